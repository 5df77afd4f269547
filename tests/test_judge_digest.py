"""`judge_digest` covers the code that can change a verdict or a time, and no other."""

from kernelproof.judge.host import digest
from kernelproof.plugin.registry import find_board
from support.archives import MOE
from support.boards import install_scaffold
from support.suites import BOARDS


def test_it_covers_the_checks_the_rules_and_the_boards_own_code_but_no_bystander():
    covered = {module.removeprefix("kernelproof.") for module in digest.deciding_code(BOARDS[MOE])}
    deciding = (
        "records.base",
        "rules.contest",
        "judge.guards.frames",
        "judge.protocols.replay",
        "judge.runner.compile_pool",
    )
    assert {
        *deciding,
        "shipped.challenge.nvfp4",
        f"shipped.{MOE}.reference",
        f"shipped.{MOE}.cases",
        "solution.sources",
    } <= covered
    bystanders = "judge.audits", "judge.host.batch", "judge.protocols.eager", "shipped.muse_bf16_proj", "archive", "cli"
    assert not [module for module in covered if module.startswith((*bystanders, f"shipped.{MOE}.starter", "report"))]


def test_a_plugins_bound_counts_and_its_comments_and_its_starter_do_not(tmp_path, monkeypatch):
    install_scaffold(tmp_path, monkeypatch)
    board = find_board("fresh")
    before, problem = digest.judge_digest(board), board.starter.with_name("problem.py")
    board.starter.write_text("changed = 1")
    problem.write_text(problem.read_text() + "# a comment\n")
    assert digest.judge_digest(board) == before
    (cases := problem.with_name("cases.py")).write_text(cases.read_text().replace("1e-4", "1e-3"))
    assert digest.judge_digest(board) != before
