"""What every process needs: logs, metrics, health, audit, retries, rate limits and tasks."""
