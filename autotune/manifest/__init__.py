"""The Kubernetes or Helm file that runs a service: its command, and a patch of it. No cluster is ever asked."""
