import io

from lightning_ddp_guard.reporting.terminal import say, show


def test_a_result_goes_to_standard_output_and_a_message_to_standard_error(capsys):
    show("result \x1b[2J")
    say("message \x1b[2J", may_block=True)
    assert tuple(capsys.readouterr()) == ("result \\x1b[2J\n", "message \\x1b[2J\n")


def test_what_the_encoding_lacks_is_escaped():
    file = io.TextIOWrapper(io.BytesIO(), "ascii")
    show("époque \ud800", file)
    assert file.buffer.getvalue() == b"\\xe9poque \\ud800\n"
