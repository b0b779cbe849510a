package main

import (
	"context"

	commonpb "go.temporal.io/api/common/v1"
	historypb "go.temporal.io/api/history/v1"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	archiverspb "go.temporal.io/server/api/archiver/v1"
	"go.temporal.io/server/common/archiver"
	"go.temporal.io/server/common/searchattribute"
	"google.golang.org/grpc/status"
)

const scheme = "histvault"

// Neither archiver stores anything. Each waits for histvault, so Temporal's deletion waits too.
type (
	historyArchiver    struct{ *client }
	visibilityArchiver struct{ *client }
)

func (*client) ValidateURI(uri archiver.URI) error {
	if uri.Scheme() != scheme {
		return archiver.ErrURISchemeMismatch
	}
	return nil
}

func (a historyArchiver) Archive(ctx context.Context, _ archiver.URI, run *archiver.ArchiveHistoryRequest, _ ...archiver.ArchiveOption) error {
	return a.handOver(ctx, closeEvent{run.Namespace, run.WorkflowID, run.RunID, run.NextEventID - 1, true})
}

func (a visibilityArchiver) Archive(ctx context.Context, _ archiver.URI, run *archiverspb.VisibilityRecord, _ ...archiver.ArchiveOption) error {
	return a.handOver(ctx, closeEvent{run.Namespace, run.WorkflowId, run.RunId, run.HistoryLength, true})
}

func (a historyArchiver) Get(ctx context.Context, _ archiver.URI, request *archiver.GetHistoryRequest) (*archiver.GetHistoryResponse, error) {
	namespace, err := a.namespaceName(ctx, request.NamespaceID)
	if err != nil {
		return nil, asServiceError(err)
	}
	page, err := a.gateway.GetWorkflowExecutionHistory(a.authorized(ctx), &workflowservice.GetWorkflowExecutionHistoryRequest{
		Namespace:       namespace,
		Execution:       &commonpb.WorkflowExecution{WorkflowId: request.WorkflowID, RunId: request.RunID},
		MaximumPageSize: int32(request.PageSize),
		NextPageToken:   request.NextPageToken,
	})
	if err != nil {
		return nil, asServiceError(err)
	}
	return &archiver.GetHistoryResponse{HistoryBatches: []*historypb.History{page.History}, NextPageToken: page.NextPageToken}, nil
}

func (a visibilityArchiver) Query(ctx context.Context, _ archiver.URI, request *archiver.QueryVisibilityRequest, _ searchattribute.NameTypeMap) (*archiver.QueryVisibilityResponse, error) {
	namespace, err := a.namespaceName(ctx, request.NamespaceID)
	if _, isUnknown := asServiceError(err).(*serviceerror.NamespaceNotFound); isUnknown {
		// Nothing of this namespace has been archived yet.
		return &archiver.QueryVisibilityResponse{}, nil
	} else if err != nil {
		return nil, asServiceError(err)
	}
	page, err := a.gateway.ListArchivedWorkflowExecutions(a.authorized(ctx), &workflowservice.ListArchivedWorkflowExecutionsRequest{
		Namespace:     namespace,
		Query:         request.Query,
		PageSize:      int32(request.PageSize),
		NextPageToken: request.NextPageToken,
	})
	if err != nil {
		return nil, asServiceError(err)
	}
	return &archiver.QueryVisibilityResponse{Executions: page.Executions, NextPageToken: page.NextPageToken}, nil
}

func asServiceError(err error) error {
	if err == nil {
		return nil
	}
	return serviceerror.FromStatus(status.Convert(err))
}
