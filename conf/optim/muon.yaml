name: muon
lr: 1.0e-6  # Muon's update is scaled to the size of AdamW's, so AdamW's rates carry over
