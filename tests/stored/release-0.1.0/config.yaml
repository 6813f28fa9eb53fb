expect-gpus: 2
expect-driver: "550"
cuda-version: "12.4"
skip: [devchar]
probe-timeout: 30s
findings:
  health.slowdown: fail
