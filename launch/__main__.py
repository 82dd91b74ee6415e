"""`python -m launch`: run the trainer on Hugging Face Jobs under a cost cap."""

from trainer.__main__ import as_program, set_up_logging


def run(arguments: list[str]) -> int:
    from launch import cli  # only after `as_program` has checked that nothing shadows our packages

    set_up_logging(is_main=True)
    return cli.run(arguments)


if __name__ == "__main__":
    as_program(run)
