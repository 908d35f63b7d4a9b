# The chat service.
apiVersion: v1
kind: ConfigMap
metadata: {name: chat-settings}
data:
  CONTEXT: "8192"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2  # one for each zone
  selector:
    matchLabels: &labels {app: chat}
  template:
    metadata:
      labels: *labels
    spec:
      containers:
      - name: proxy
        image: envoyproxy/envoy:v1.33
      - name: vllm
        image: vllm/vllm-openai:v0.32.0
        args:
          - Qwen/Qwen3-8B
          - --max-model-len
          - $(CONTEXT)
          # Kept low since the outage.
          - --max_num_seqs
          - '8'   # was 4
          - --enforce-eager
          - --api-key
          - $(API_KEY)

        envFrom:
        - configMapRef: {name: chat-settings}
        env:
        - name: API_KEY
          valueFrom:
            secretKeyRef: {name: chat, key: api}
        - name: HF_HOME
          value: /cache/hub
        - name: VLLM_LOGGING_LEVEL
          value: INFO
        resources:
          limits: {nvidia.com/gpu: 1, memory: 64Gi}
        livenessProbe:
          httpGet: {path: /health, port: 8000}
          initialDelaySeconds: 120
        volumeMounts:
        - {name: cache, mountPath: /cache}
        - {name: shm, mountPath: /dev/shm}
      volumes:
      - name: cache
        persistentVolumeClaim: {claimName: hub}
      - name: shm
        emptyDir: {medium: Memory}
