"""For developers: local servers, sample workflows, the demo and the soak."""

import os

# A server that runs as another user is started by fork, where gRPC's handlers can crash the child.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
