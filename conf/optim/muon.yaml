# Muon's update is scaled to the size of AdamW's, so AdamW's rates carry over.
name: muon
