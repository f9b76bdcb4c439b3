from lightning_ddp_guard._settings import Settings
from lightning_ddp_guard.monitor.limits import Limit, Limits
from lightning_ddp_guard.monitor.node.memory import SharedMemory
from lightning_ddp_guard.monitor.position import Position, Section


def test_set_and_unset_limits():
    limits = Limits(Settings({"data": 5, "other": 7}), 1800)
    assert [limits.at(stage, "") for stage in ("data", "train", "mine")] == [(5, True), (1800, False), (7, True)]


def test_auto_holds_back_until_a_place_is_known_and_is_generous():
    limits = Limits(Settings("auto"), 1800)
    for seconds in (30, 0.1):  # the first step compiles
        limits.learn("train", "training_step", seconds)
        assert limits.at("train", "training_step") == (1800, False)
    limits.learn("train", "training_step", 0.1)
    assert limits.at("train", "training_step") == (600, True)
    assert limits.at("train", "on_train_epoch_end") == (1800, False)
    limits.learn("train", "on_train_epoch_end", 100)
    assert limits.at("train", "training_step") == (1800, False)


def test_auto_has_a_floor_and_is_fed_by_the_ranks_moves():
    memory = SharedMemory.private()
    position = Position(memory, Limits(Settings("auto"), 1800))
    for _ in range(4):
        position.move("data")
        position.move("validation", "validation_step")
    assert memory.place() == (120, True, False, "validation", "validation_step")


def test_a_section_hides_the_stage_until_it_ends():
    memory = SharedMemory.private()
    position = Position(memory, Limits(Settings({"checkpoint": 5}), 1800))
    position.set_hot(True)
    position.enter(Section("wait", Limit(60, True), gated=True))
    position.move("checkpoint", "on_save_checkpoint")
    assert (memory.place(), position.gated) == ((60, True, True, "wait", "on_save_checkpoint"), True)
    position.leave()
    assert (memory.place(), position.gated) == ((5, True, False, "checkpoint", "on_save_checkpoint"), False)
