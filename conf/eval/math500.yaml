name: HuggingFaceH4/MATH-500
