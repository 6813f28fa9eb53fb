# Made from k8s/chart by k8s/render.py. Change it in an overlay or a copy.
apiVersion: v1
kind: Pod
metadata:
  name: app-image
spec:
  restartPolicy: OnFailure
  automountServiceAccountToken: false
  enableServiceLinks: false
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  volumes:
    - {name: gpuvalidate, emptyDir: {}}
  initContainers:
    - name: gpuvalidate-copy
      image: "gpuvalidate:0.2.0"
      imagePullPolicy: IfNotPresent
      terminationMessagePolicy: FallbackToLogsOnError
      command: [cp, -R, /opt/gpuvalidate/., /.gpuvalidate]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        runAsUser: 65534
      volumeMounts:
        - {name: gpuvalidate, mountPath: /.gpuvalidate}
    - name: gpuvalidate
      image: "nvidia/cuda:12.4.1-base-ubuntu22.04"  # the application's image; repeat its env too
      terminationMessagePolicy: FallbackToLogsOnError
      command: [/.gpuvalidate/bin/gpuvalidate]
      args:
        - --scope=container
        - --termination-log=/dev/termination-log
        # - --python=python3  # also have its PyTorch, JAX, TensorFlow or CuPy compute; that takes as long as their import
      envFrom:  # GPUVALIDATE_* variables
        - configMapRef: {name: gpuvalidate-init, optional: true}
      resources:  # the same as the application's, so that both get the same devices
        limits:
          nvidia.com/gpu: 1
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        runAsUser: 65534
      volumeMounts:
        - {name: gpuvalidate, mountPath: /.gpuvalidate, readOnly: true}
  containers:
    - name: app
      image: "nvidia/cuda:12.4.1-base-ubuntu22.04"
      command: ["nvidia-smi","-L"]
      resources:
        limits:
          nvidia.com/gpu: 1
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
        readOnlyRootFilesystem: true
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
        runAsUser: 65534
