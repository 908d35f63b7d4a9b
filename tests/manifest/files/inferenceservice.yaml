apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: chat
spec:
  predictor:
    maxReplicas: 3
    model:
      modelFormat:
        name: huggingface
      storageUri: hf://Qwen/Qwen3-8B
      args:
        - --model_name=chat
        - --backend=vllm
        - --max_model_len=8192
        - --max-num-seqs=8
        - --enforce-eager
      resources:
        limits:
          nvidia.com/gpu: "1"
