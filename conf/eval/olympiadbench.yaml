# These are OlympiadBench's 674 open-ended maths problems in English that need no picture.
name: Hothan/OlympiadBench
subset: OE_TO_maths_en_COMP
split: train
max_prompt_tokens: 2048 # Two prompts have about 1,280 tokens.
