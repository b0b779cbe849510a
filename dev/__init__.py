"""For developers: local servers, sample workflows, the demo and the soak."""
