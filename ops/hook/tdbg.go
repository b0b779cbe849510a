package main

import (
	"go.temporal.io/server/service/history/tasks"
	"go.temporal.io/server/tools/tdbg"
)

// runTdbg is Temporal's own tool, whose stock build refuses the dead letters of archival tasks.
func runTdbg(arguments []string) error {
	categories := tasks.NewDefaultTaskCategoryRegistry()
	categories.AddCategory(tasks.CategoryArchival)
	return tdbg.NewCliApp(func(params *tdbg.Params) { params.TaskCategoryRegistry = categories }).Run(arguments)
}
