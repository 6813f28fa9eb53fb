"""Facts about RDMA adapters, and about what jobs need to use them."""
