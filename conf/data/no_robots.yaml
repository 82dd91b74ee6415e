# The set holds chats, for command=sft. Its licence is CC BY-NC 4.0.
name: HuggingFaceH4/no_robots
