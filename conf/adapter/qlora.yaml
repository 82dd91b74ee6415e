# LoRA on a 4-bit base. Needs bitsandbytes.
name: qlora
