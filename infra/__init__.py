"""The production stack: for containers in `compose.yaml`, and as plain processes in `local`."""
