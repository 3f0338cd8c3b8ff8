"""Values as JSON and safetensors."""
