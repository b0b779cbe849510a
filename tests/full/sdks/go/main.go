// The Go SDK's share of tests/full/test_sdks.py, which describes the workload.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"
	"sync"
	"time"

	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/worker"
	"go.temporal.io/sdk/workflow"
)

const queue = "sdks"

var (
	lock     sync.Mutex
	executed = map[string]int{}
)

// Step fails until its attempt has the given number, and then takes the given seconds.
func Step(ctx context.Context, goodAttempt, seconds int) error {
	info := activity.GetInfo(ctx)
	lock.Lock()
	executed[info.WorkflowExecution.ID]++
	lock.Unlock()
	if int(info.Attempt) < goodAttempt {
		return temporal.NewApplicationError("rate limited", "Busy")
	}
	time.Sleep(time.Duration(seconds) * time.Second)
	return nil
}

func retries(interval time.Duration, attempts int32) *temporal.RetryPolicy {
	return &temporal.RetryPolicy{InitialInterval: interval, BackoffCoefficient: 1, MaximumAttempts: attempts}
}

func Probe(ctx workflow.Context, scenario string) error {
	remote := func(timeout time.Duration, attempts int32) workflow.Context {
		return workflow.WithActivityOptions(ctx, workflow.ActivityOptions{
			StartToCloseTimeout: timeout, RetryPolicy: retries(10*time.Millisecond, attempts),
		})
	}
	// This SDK backs off through a timer only for longer than a workflow task may take.
	local := func(attempts int32) workflow.Context {
		return workflow.WithLocalActivityOptions(ctx, workflow.LocalActivityOptions{
			ScheduleToCloseTimeout: time.Hour, RetryPolicy: retries(11*time.Second, attempts),
		})
	}
	switch scenario {
	case "retried":
		first := workflow.ExecuteLocalActivity(local(5), Step, 3, 0)
		second := workflow.ExecuteLocalActivity(local(5), Step, 2, 0)
		third := workflow.ExecuteActivity(remote(time.Minute, 5), Step, 3, 0)
		return errors.Join(first.Get(ctx, nil), second.Get(ctx, nil), third.Get(ctx, nil))
	case "local-fails":
		return workflow.ExecuteLocalActivity(local(2), Step, 9, 0).Get(ctx, nil)
	case "times-out":
		return workflow.ExecuteActivity(remote(3*time.Second, 2), Step, 2, 6).Get(ctx, nil)
	case "parent":
		return workflow.ExecuteChildWorkflow(workflow.WithChildOptions(ctx, workflow.ChildWorkflowOptions{
			WorkflowID: "child", RetryPolicy: retries(10*time.Millisecond, 2),
		}), Probe, "child").Get(ctx, nil)
	}
	if workflow.GetInfo(ctx).Attempt == 1 {
		return temporal.NewApplicationError("nothing left", "OutOfStock")
	}
	return temporal.NewApplicationError("card declined", "Declined")
}

// rootMessage is that of the deepest error, or of the first timeout on the way there.
func rootMessage(err error) (message string) {
	for ; err != nil; err = errors.Unwrap(err) {
		switch failure := err.(type) {
		case *temporal.TimeoutError:
			return failure.Message()
		case *temporal.ApplicationError:
			message = failure.Message()
		}
	}
	return message
}

func must(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	ctx, scenarios := context.Background(), os.Args[4:]
	c, err := client.Dial(client.Options{HostPort: os.Args[1], Namespace: os.Args[2], Identity: "go"})
	must(err)
	w := worker.New(c, queue, worker.Options{})
	w.RegisterWorkflow(Probe)
	w.RegisterActivity(Step)
	must(w.Start())
	var runs []client.WorkflowRun
	for _, scenario := range scenarios {
		options := client.StartWorkflowOptions{ID: scenario, TaskQueue: queue}
		run, err := c.ExecuteWorkflow(ctx, options, Probe, scenario)
		must(err)
		runs = append(runs, run)
	}
	raised := map[string]string{}
	for _, run := range runs {
		raised[run.GetID()] = rootMessage(run.Get(ctx, nil))
	}
	w.Stop()
	seen, err := json.Marshal(map[string]any{"executed": executed, "raised": raised})
	must(err)
	must(os.WriteFile(os.Args[3], seen, 0o600))
}
