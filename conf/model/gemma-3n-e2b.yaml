# Gated: accept its terms on the Hub and log in. Only the text model is loaded. Unsafe in fp16.
name: google/gemma-3n-E2B-it
