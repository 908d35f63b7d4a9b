apiVersion: serving.kserve.io/v1alpha1
kind: LLMInferenceService
metadata:
  name: chat
spec:
  replicas: 2
  model:
    uri: hf://Qwen/Qwen3-8B
    name: chat
  template:
    containers:
      - name: main
        env:
          - name: VLLM_ADDITIONAL_ARGS
            value: '--enforce-eager --max-model-len 8192 --max-num-seqs 8'
