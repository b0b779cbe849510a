"""What runs around histvault: local servers, sample workflows and the demo."""
