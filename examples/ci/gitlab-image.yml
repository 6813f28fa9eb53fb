# An image that the fleet cannot run fails here, on a runner without a GPU.
# An earlier job has unpacked the bundle to gpuvalidate/, and fetched fleet.json from `gpuvalidate cluster --json`.
image-fits-the-fleet:
  stage: test
  image:
    name: $CI_REGISTRY_IMAGE:$CI_COMMIT_SHA
    entrypoint: [""]
  script:
    - gpuvalidate/bin/gpuvalidate merge fleet.json --python=python3 --junit-xml=gpuvalidate.xml
  artifacts:
    when: always
    reports:
      junit: gpuvalidate.xml
