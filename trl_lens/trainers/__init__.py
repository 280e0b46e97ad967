"""All that knows the insides of transformers, TRL, Accelerate or DeepSpeed."""
