from lightning_ddp_guard._patching import Patches


class Base:
    def greet(self):
        return "hello"


class Child(Base):
    pass


def test_undo_restores_own_and_inherited_attributes_exactly():
    before, patches = (dict(vars(Base)), dict(vars(Child))), Patches()
    for owner in (Base, Child, Child):
        patches.replace(owner, "greet", lambda greet: lambda self: greet(self) + "!")
    assert Child().greet() == "hello!!!"
    patches.undo()
    assert (dict(vars(Base)), dict(vars(Child))) == before


def test_a_later_patch_of_somebody_elses_is_kept():
    child, patches = Child(), Patches()
    patches.set(child, "greet", lambda: "ours")
    child.greet = lambda: "theirs"
    patches.undo()
    assert child.greet() == "theirs"
