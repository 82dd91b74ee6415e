name: dimuon  # needs adapter=lora or qlora
lr: 3.0e-4  # 30 times the 1e-5 that is usual for AdamW on LoRA in RL
