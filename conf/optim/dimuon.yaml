# Dimuon needs adapter=lora or qlora, and 30 times the rate of AdamW.
name: dimuon
