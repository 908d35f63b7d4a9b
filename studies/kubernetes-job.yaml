# Runs a study in a service's own image, on its own kind of node. See docs/how-to/kubernetes.md.
# Copy the service's nodeSelector, tolerations, resources, volumes and Secrets into it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: autotune
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 5Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: autotune
spec:
  # A pod that is evicted resumes the study.
  backoffLimit: 3
  template:
    spec:
      restartPolicy: Never
      # The pod's pause process then reaps orphans.
      shareProcessNamespace: true
      automountServiceAccountToken: false
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
      initContainers:
        - name: study
          image: &image registry.example/autotune:v0.32.0
          workingDir: /results
          command: [sh, -c]
          args:
            - >-
              cp -L /input/* . &&
              exec /opt/autotune/bin/python -I -m autotune study
              --manifest deployment.yaml --vllm vllm --workload workload.jsonl.gz
              --goal capacity --slo 'ttft.p95<=1s' --slo 'tpot.p95<=50ms' --target-rate 40 --price 2.50 --budget 3h
          resources:
            limits: {nvidia.com/gpu: 1, memory: 64Gi}
          volumeMounts:
            - &results {name: results, mountPath: /results}
            - {name: input, mountPath: /input}
            - {name: shm, mountPath: /dev/shm}
      # Each has one result as its log. `kubectl describe` shows the patch's notes.
      containers:
        - name: patch
          image: *image
          workingDir: /results
          command: [sh, -c]
          args: [/opt/autotune/bin/python -I -m autotune export --format patch 2>/dev/termination-log]
          volumeMounts: [*results]
        - name: text
          image: *image
          workingDir: /results
          args: [report, --format=markdown, --out=-]
          volumeMounts: [*results]
      volumes:
        - name: input
          configMap: {name: autotune}
        - name: results
          persistentVolumeClaim: {claimName: autotune}
        - name: shm
          emptyDir: {medium: Memory}
