// The Java SDK's share of tests/full/test_sdks.py, which describes the workload.

import com.fasterxml.jackson.databind.ObjectMapper;
import io.temporal.activity.*;
import io.temporal.client.*;
import io.temporal.common.RetryOptions;
import io.temporal.failure.*;
import io.temporal.serviceclient.*;
import io.temporal.worker.*;
import io.temporal.workflow.*;
import java.io.File;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.locks.LockSupport;

public class Workload {
  static final String QUEUE = "sdks";
  static final Map<String, Integer> executed = new ConcurrentHashMap<>();

  @ActivityInterface
  public interface Steps {
    /** Fails until its attempt has the given number, and then takes the given seconds. */
    void step(int goodAttempt, int seconds);
  }

  public static class StepsImpl implements Steps {
    public void step(int goodAttempt, int seconds) {
      ActivityInfo info = Activity.getExecutionContext().getInfo();
      executed.merge(info.getWorkflowId(), 1, Integer::sum);
      if (info.getAttempt() < goodAttempt) {
        throw ApplicationFailure.newFailure("rate limited", "Busy");
      }
      LockSupport.parkNanos(Duration.ofSeconds(seconds).toNanos());
    }
  }

  @WorkflowInterface
  public interface Probe {
    @WorkflowMethod
    void run(String scenario);
  }

  static RetryOptions retries(int millis, int attempts) {
    return RetryOptions.newBuilder()
        .setInitialInterval(Duration.ofMillis(millis))
        .setBackoffCoefficient(1)
        .setMaximumAttempts(attempts)
        .build();
  }

  static Steps remote(int timeoutSeconds, int attempts) {
    return Workflow.newActivityStub(
        Steps.class,
        ActivityOptions.newBuilder()
            .setStartToCloseTimeout(Duration.ofSeconds(timeoutSeconds))
            .setRetryOptions(retries(10, attempts))
            .build());
  }

  static Steps local(int attempts) {
    return Workflow.newLocalActivityStub(
        Steps.class,
        LocalActivityOptions.newBuilder()
            .setStartToCloseTimeout(Duration.ofMinutes(1))
            .setLocalRetryThreshold(Duration.ofMillis(100))
            .setRetryOptions(retries(1000, attempts))
            .build());
  }

  public static class ProbeImpl implements Probe {
    public void run(String scenario) {
      switch (scenario) {
        case "retried" ->
            Promise.allOf(
                    Async.procedure(local(5)::step, 3, 0),
                    Async.procedure(local(5)::step, 2, 0),
                    Async.procedure(remote(60, 5)::step, 3, 0))
                .get();
        case "local-fails" -> local(2).step(9, 0);
        case "times-out" -> remote(3, 2).step(2, 6);
        case "parent" ->
            Workflow.newChildWorkflowStub(
                    Probe.class,
                    ChildWorkflowOptions.newBuilder()
                        .setWorkflowId("child")
                        .setRetryOptions(retries(10, 2))
                        .build())
                .run("child");
        default ->
            throw Workflow.getInfo().getAttempt() == 1
                ? ApplicationFailure.newFailure("nothing left", "OutOfStock")
                : ApplicationFailure.newFailure("card declined", "Declined");
      }
    }
  }

  /** That of the deepest error, or of the first timeout on the way there. */
  static String rootMessage(Throwable error) {
    while (error.getCause() != null && !(error instanceof TimeoutFailure)) {
      error = error.getCause();
    }
    return ((TemporalFailure) error).getOriginalMessage();
  }

  public static void main(String[] args) throws Exception {
    WorkflowClient client =
        WorkflowClient.newInstance(
            WorkflowServiceStubs.newServiceStubs(
                WorkflowServiceStubsOptions.newBuilder().setTarget(args[0]).build()),
            WorkflowClientOptions.newBuilder().setNamespace(args[1]).setIdentity("java").build());
    WorkerFactory factory = WorkerFactory.newInstance(client);
    Worker worker =
        factory.newWorker(
            QUEUE, WorkerOptions.newBuilder().setDefaultDeadlockDetectionTimeout(9000).build());
    worker.registerWorkflowImplementationTypes(ProbeImpl.class);
    worker.registerActivitiesImplementations(new StepsImpl());
    factory.start();
    Map<String, String> raised = new TreeMap<>();
    for (String scenario : Arrays.copyOfRange(args, 3, args.length)) {
      WorkflowOptions options =
          WorkflowOptions.newBuilder().setWorkflowId(scenario).setTaskQueue(QUEUE).build();
      try {
        client.newWorkflowStub(Probe.class, options).run(scenario);
        raised.put(scenario, "");
      } catch (WorkflowFailedException error) {
        raised.put(scenario, rootMessage(error));
      }
    }
    new ObjectMapper().writeValue(new File(args[2]), Map.of("executed", executed, "raised", raised));
    System.exit(0);
  }
}
