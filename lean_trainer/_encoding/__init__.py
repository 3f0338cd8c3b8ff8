"""Values as JSON and safetensors, which are read back without running code."""
