package main

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/server/common/log"
	"go.temporal.io/server/common/log/tag"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/metadata"
)

const (
	// Temporal archives each run in a task of its own. Gathering them makes large packs.
	gatherFor = 3 * time.Second
	// Half of Temporal's 512 archival workers, so that one batch gathers while another is stored.
	maxBatch = 256
	// How long histvault may take, within the 30 seconds that Temporal gives the task.
	waitSeconds = 15
)

type closeEvent struct {
	Namespace     string `json:"namespace"`
	WorkflowID    string `json:"workflowId"`
	RunID         string `json:"runId"`
	HistoryLength int64  `json:"historyLength"`
	// Temporal is waiting, so no delay of policy applies.
	Immediate bool `json:"immediate"`
}

// One request to histvault, which the tasks of all its runs wait for.
type batch struct {
	events   []closeEvent
	position map[closeEvent]int
	timer    *time.Timer
	done     chan struct{}
	receipts []struct{ State string }
	err      error
}

type client struct {
	url, token string
	http       *http.Client
	gateway    workflowservice.WorkflowServiceClient
	logger     log.Logger
	names      sync.Map

	mutex     sync.Mutex
	gathering *batch
}

func connect(settings map[string]any, logger log.Logger) (*client, error) {
	url, _ := settings["url"].(string)
	address, _ := settings["grpcAddress"].(string)
	if url == "" || address == "" || len(settings) != 2 {
		return nil, errors.New("customStores.histvault takes exactly url and grpcAddress")
	}
	transport := insecure.NewCredentials()
	if strings.HasPrefix(url, "https://") {
		transport = credentials.NewTLS(&tls.Config{MinVersion: tls.VersionTLS12})
	}
	connection, err := grpc.NewClient(address, grpc.WithTransportCredentials(transport),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(128<<20)))
	if err != nil {
		return nil, err
	}
	return &client{
		url:     strings.TrimRight(url, "/"),
		token:   os.Getenv("HISTVAULT_HOOK_TOKEN"),
		http:    &http.Client{Timeout: (waitSeconds + 10) * time.Second},
		gateway: workflowservice.NewWorkflowServiceClient(connection),
		logger:  logger,
	}, nil
}

// handOver returns nil only when the run may be deleted.
func (c *client) handOver(ctx context.Context, event closeEvent) error {
	joined, position := c.join(event)
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-joined.done:
	}
	if joined.err != nil {
		return fmt.Errorf("histvault: %w", joined.err)
	}
	switch state := joined.receipts[position].State; state {
	case "ARCHIVED", "SKIPPED", "ERASED":
		return nil
	default:
		return fmt.Errorf("histvault: the run is %s, not archived yet", state)
	}
}

func (c *client) join(event closeEvent) (*batch, int) {
	c.mutex.Lock()
	defer c.mutex.Unlock()
	if c.gathering == nil || len(c.gathering.events) == maxBatch {
		started := &batch{position: map[closeEvent]int{}, done: make(chan struct{})}
		c.gathering = started
		started.timer = time.AfterFunc(gatherFor, func() { c.send(started) })
	}
	joined := c.gathering
	// The history and the visibility archiver both come with each run.
	if _, isThere := joined.position[event]; !isThere {
		c.logger.Info("handing a run to histvault", tag.WorkflowNamespace(event.Namespace),
			tag.WorkflowID(event.WorkflowID), tag.WorkflowRunID(event.RunID))
		joined.position[event] = len(joined.events)
		joined.events = append(joined.events, event)
	}
	if len(joined.events) == maxBatch && joined.timer.Stop() {
		go c.send(joined)
	}
	return joined, joined.position[event]
}

func (c *client) send(gathered *batch) {
	c.mutex.Lock()
	if c.gathering == gathered {
		c.gathering = nil
	}
	c.mutex.Unlock()
	gathered.err = c.post(gathered)
	close(gathered.done)
}

func (c *client) post(gathered *batch) error {
	body, err := json.Marshal(gathered.events)
	if err != nil {
		return err
	}
	url := fmt.Sprintf("%s/api/v1/close-events?wait=%d", c.url, waitSeconds)
	request, err := http.NewRequest(http.MethodPost, url, bytes.NewReader(body))
	if err != nil {
		return err
	}
	request.Header.Set("Content-Type", "application/json")
	if c.token != "" {
		request.Header.Set("Authorization", "Bearer "+c.token)
	}
	reply, err := c.http.Do(request)
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode != http.StatusAccepted {
		cause, _ := io.ReadAll(io.LimitReader(reply.Body, 1000))
		return fmt.Errorf("%s: %s", reply.Status, cause)
	}
	if err := json.NewDecoder(reply.Body).Decode(&gathered.receipts); err != nil {
		return err
	}
	if len(gathered.receipts) != len(gathered.events) {
		return errors.New("the reply is about other runs than the request")
	}
	return nil
}

func (c *client) authorized(ctx context.Context) context.Context {
	return metadata.NewOutgoingContext(ctx, metadata.Pairs("authorization", "Bearer "+c.token))
}

// Temporal gives archivers only the namespace's id when it reads.
func (c *client) namespaceName(ctx context.Context, id string) (string, error) {
	if name, isKnown := c.names.Load(id); isKnown {
		return name.(string), nil
	}
	described, err := c.gateway.DescribeNamespace(c.authorized(ctx), &workflowservice.DescribeNamespaceRequest{Id: id})
	if err != nil {
		return "", err
	}
	c.names.Store(id, described.NamespaceInfo.Name)
	return described.NamespaceInfo.Name, nil
}
