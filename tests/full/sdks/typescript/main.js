// The worker and the client for workflows.ts, which the SDK's bundler compiles.
const { writeFileSync } = require('node:fs');
const { setTimeout } = require('node:timers/promises');
const { activityInfo, ApplicationFailure } = require('@temporalio/activity');
const { Client, Connection, TimeoutFailure } = require('@temporalio/client');
const { NativeConnection, Worker } = require('@temporalio/worker');

const [address, namespace, output, ...scenarios] = process.argv.slice(2);
const [taskQueue, identity] = ['sdks', 'typescript'];
const [executed, raised] = [{}, {}];

// Fails until its attempt has the given number, and then takes the given seconds.
async function Step(goodAttempt, seconds) {
  const { attempt, workflowExecution } = activityInfo();
  executed[workflowExecution.workflowId] = (executed[workflowExecution.workflowId] ?? 0) + 1;
  if (attempt < goodAttempt) throw ApplicationFailure.retryable('rate limited', 'Busy');
  await setTimeout(seconds * 1000);
}

// That of the deepest error, or of the first timeout on the way there.
const rootMessage = (error) =>
  error.cause && !(error instanceof TimeoutFailure) ? rootMessage(error.cause) : error.message;

async function main() {
  const connection = await Connection.connect({ address });
  const client = new Client({ connection, namespace, identity });
  const worker = await Worker.create({
    connection: await NativeConnection.connect({ address }),
    workflowsPath: require.resolve('./workflows.ts'),
    activities: { Step },
    namespace,
    taskQueue,
    identity,
  });
  const run = async (scenario) => {
    raised[scenario] = await client.workflow
      .execute('Probe', { args: [scenario], workflowId: scenario, taskQueue })
      .then(() => '', rootMessage);
  };
  await worker.runUntil(() => Promise.all(scenarios.map(run)));
  writeFileSync(output, JSON.stringify({ executed, raised }));
  process.exit(0);
}

main();
