// The TypeScript SDK's share of tests/full/test_sdks.py, which describes the workload.
import * as workflow from '@temporalio/workflow';

type Steps = { Step(goodAttempt: number, seconds: number): Promise<void> };

const retries = (initialInterval: number, maximumAttempts: number) => ({
  initialInterval,
  backoffCoefficient: 1,
  maximumAttempts,
});

const remote = (startToCloseTimeout: number, attempts: number) =>
  workflow.proxyActivities<Steps>({ startToCloseTimeout, retry: retries(10, attempts) });

const local = (attempts: number) =>
  workflow.proxyLocalActivities<Steps>({
    startToCloseTimeout: 60_000,
    localRetryThreshold: 100,
    retry: retries(1000, attempts),
  });

export async function Probe(scenario: string): Promise<unknown> {
  switch (scenario) {
    case 'retried':
      return Promise.all([local(5).Step(3, 0), local(5).Step(2, 0), remote(60_000, 5).Step(3, 0)]);
    case 'local-fails':
      return local(2).Step(9, 0);
    case 'times-out':
      return remote(3000, 2).Step(2, 6);
    case 'parent':
      return workflow.executeChild(Probe, {
        args: ['child'],
        workflowId: 'child',
        retry: retries(10, 2),
      });
  }
  throw workflow.workflowInfo().attempt === 1
    ? workflow.ApplicationFailure.retryable('nothing left', 'OutOfStock')
    : workflow.ApplicationFailure.retryable('card declined', 'Declined');
}
