# The model is gated, so accept its terms on the Hub and log in. Only its text model is loaded. It is unsafe in fp16.
name: google/gemma-3n-E2B-it
