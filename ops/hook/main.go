// Temporal's server with one more archival provider, "histvault". docs/hook.md describes its use.
package main

import (
	"flag"
	"fmt"
	"os"
	"strings"

	"go.temporal.io/server/common/archiver"
	"go.temporal.io/server/common/archiver/provider"
	"go.temporal.io/server/common/authorization"
	"go.temporal.io/server/common/config"
	"go.temporal.io/server/common/log"
	_ "go.temporal.io/server/common/persistence/sql/sqlplugin/mysql"
	_ "go.temporal.io/server/common/persistence/sql/sqlplugin/postgresql"
	_ "go.temporal.io/server/common/persistence/sql/sqlplugin/sqlite"
	"go.temporal.io/server/temporal"
)

func main() {
	if err := dispatch(); err != nil {
		fmt.Fprintln(os.Stderr, "Error:", err)
		os.Exit(1)
	}
}

func dispatch() error {
	file := flag.String("config-file", os.Getenv("TEMPORAL_SERVER_CONFIG_FILE_PATH"), "the server's YAML configuration")
	services := flag.String("services", servicesFromEnvironment(), "the services to run, separated by commas")
	flag.Parse()
	switch flag.Arg(0) {
	case "":
		return run(*file, strings.Split(*services, ","))
	case "tdbg":
		return runTdbg(flag.Args())
	default:
		return fmt.Errorf("unknown command %q: give none to start the server, or tdbg", flag.Arg(0))
	}
}

// Temporal's Helm chart names each pod's service in one of these variables.
func servicesFromEnvironment() string {
	for _, name := range []string{"TEMPORAL_SERVICES", "SERVICES"} {
		if value := os.Getenv(name); value != "" {
			return value
		}
	}
	return strings.Join(temporal.DefaultServices, ",")
}

func run(file string, services []string) error {
	if file == "" {
		return fmt.Errorf("give --config-file, or set TEMPORAL_SERVER_CONFIG_FILE_PATH")
	}
	cfg, err := config.Load(config.WithConfigFile(file))
	if err != nil {
		return err
	}
	logger := log.NewZapLogger(log.BuildZapLogger(cfg.Log))
	access := &cfg.Global.Authorization
	authorizer, err := authorization.GetAuthorizerFromConfig(access)
	if err != nil {
		return err
	}
	claims, err := authorization.GetClaimMapperFromConfig(access, logger)
	if err != nil {
		return err
	}
	audience, err := authorization.GetAudienceMapperFromConfig(access)
	if err != nil {
		return err
	}
	options := []temporal.ServerOption{
		temporal.ForServices(services),
		temporal.WithConfig(cfg),
		temporal.WithLogger(logger),
		temporal.InterruptOn(temporal.InterruptCh()),
		temporal.WithAuthorizer(authorizer),
		temporal.WithClaimMapper(func(*config.Config) authorization.ClaimMapper { return claims }),
		temporal.WithAudienceGetter(func(*config.Config) authorization.JWTAudienceMapper { return audience }),
	}
	if providers := cfg.Archival.History.Provider; providers != nil && providers.CustomStores[scheme] != nil {
		vault, err := connect(providers.CustomStores[scheme], logger)
		if err != nil {
			return err
		}
		options = append(options, archiverOptions(vault)...)
	}
	server, err := temporal.NewServer(options...)
	if err != nil {
		return err
	}
	return server.Start()
}

// Other schemes fall through to Temporal's own archivers.
func archiverOptions(vault *client) []temporal.ServerOption {
	history := func(params provider.NewCustomHistoryArchiverParams) (archiver.HistoryArchiver, error) {
		if params.Scheme != scheme {
			return nil, provider.ErrUnknownScheme
		}
		return historyArchiver{vault}, nil
	}
	visibility := func(params provider.NewCustomVisibilityArchiverParams) (archiver.VisibilityArchiver, error) {
		if params.Scheme != scheme {
			return nil, provider.ErrUnknownScheme
		}
		return visibilityArchiver{vault}, nil
	}
	return []temporal.ServerOption{
		temporal.WithCustomHistoryArchiverFactory(provider.CustomHistoryArchiverFactoryFunc(history)),
		temporal.WithCustomVisibilityArchiverFactory(provider.CustomVisibilityArchiverFactoryFunc(visibility)),
	}
}
