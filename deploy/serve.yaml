# The flags of `autodeploy serve`, without their dashes.
model: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct
host: 127.0.0.1
port: 8000
