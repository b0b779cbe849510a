# Values to add to Temporal's own Helm chart. Build and push the image first.
server:
  image:
    repository: registry.example.com/temporal-with-histvault
    tag: 1.31.2
  additionalEnv:
    - name: HISTVAULT_HOOK_TOKEN
      valueFrom:
        secretKeyRef: {name: histvault-hook, key: token}
  archival:
    history:
      state: enabled
      enableRead: true
      provider:
        customStores:
          histvault: {url: "http://histvault:8240", grpcAddress: "histvault:7240"}
    visibility:
      state: enabled
      enableRead: true
      provider:
        customStores:
          histvault: {}
  namespaceDefaults:
    archival:
      history: {state: enabled, URI: "histvault://archive"}
      visibility: {state: enabled, URI: "histvault://archive"}
