"""The n-gram block of Qwen4: a lookup of hashed n-grams, then a gate and a dilated conv."""
