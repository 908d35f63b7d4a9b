apiVersion: apps/v1
kind: StatefulSet
metadata:
    name: chat
spec:
    serviceName: chat
    selector: {matchLabels: {app: chat}}
    template:
        metadata: {labels: {app: chat}}
        spec:
            containers:
                -   name: engine
                    image: registry.example/llm:7
                    command: ["/bin/bash", "-c"]
                    args:
                        - |
                            # Mind --max-num-seqs.
                            export VLLM_LOGGING_LEVEL=INFO
                            exec vllm serve Qwen/Qwen3-8B \
                              --max-model-len 8192 \
                              --max-num-seqs 8 \
                              --enforce-eager 2>&1

                    startupProbe:
                        tcpSocket: {port: 8000}
                        failureThreshold: 30
