# QLoRA is LoRA on a 4-bit base. It needs bitsandbytes.
name: qlora
