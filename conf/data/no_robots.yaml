# Chats, for command=sft. CC BY-NC 4.0.
name: HuggingFaceH4/no_robots
