"""These are the usual names of columns. In each list, the first name that a table has wins."""

ID_COLUMNS = ("unique_id", "problem_id", "prompt_id", "example_id", "id")
PROBLEM_COLUMNS = ("problem", "question", "query", "prompt", "instruction", "input", "messages")
ANSWER_COLUMNS = ("final_answer", "answer", "gold", "ground_truth", "expected_answer", "target", "reward_model")
SOLUTION_COLUMNS = ("solution", "response")
CHAT_COLUMNS = ("messages", "conversation", "conversations")
COMPLETION_COLUMNS = ("completion", "output")
# These are all the columns that can reach a prompt, a gold or a reply.
CONTENT_COLUMNS = (*PROBLEM_COLUMNS, "context", *ANSWER_COLUMNS, *SOLUTION_COLUMNS, *CHAT_COLUMNS, *COMPLETION_COLUMNS)
