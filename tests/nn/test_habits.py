"""What people do to a torch model, beside an nn.Embedding twin: it is equal, or it is refused."""

import contextlib
import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import utils
from torch.optim import lr_scheduler, swa_utils

import heterps
from heterps import TableConfig, rules

KEYS = torch.arange(12)
RATE = 0.1


class Net(nn.Module):
    """`both` looks up the tables a and b, `tied` looks up b again, and `apart` has its own, c."""

    def __init__(self, device, ours):
        super().__init__()
        self.ours, options = ours, {"rule": rules.SGD(RATE), "init": heterps.Uniform(-1, 1)}
        self.both = heterps.EmbeddingBagCollection(
            [TableConfig(name, 4, **options) for name in "ab"], device=device
        )
        self.tied = heterps.Embedding(4, name="b", share=self.both)
        self.apart = heterps.Embedding(4, name="c", share=self.both, **options)
        rows = {name: self.both.comm.pull_sparse(name, KEYS) for name in "abc"}
        if not ours:
            a, b, c = (nn.Embedding.from_pretrained(rows[name], freeze=False) for name in "abc")
            self.both, self.tied, self.apart = nn.ModuleDict({"a": a, "b": b}), b, c
        torch.manual_seed(0)
        self.top = nn.Linear(16, 1).to(device)

    def bags(self, keys, weights=None):
        if not self.ours:
            scale = 1 if weights is None else weights.view(*keys.shape, 1)
            return torch.cat([(self.both[name](keys) * scale).sum(1) for name in "ab"], 1)
        lengths = torch.full((len(keys),), keys.shape[1], device=keys.device)
        given = keys if weights is None else (keys.view(-1), lengths, weights)
        return self.both({"a": given, "b": given}).values()

    def forward(self, keys, weights=None):
        parts = self.bags(keys, weights), self.tied(keys[:, 0]), self.apart(keys[:, 1])
        return self.top(torch.cat(parts, 1))

    def keys(self, number=0):
        """Every row is used in every batch, so that decay and momentum are those of dense rows."""
        order = torch.randperm(12, generator=torch.Generator().manual_seed(number))
        return torch.stack((order, order.roll(number + 1)), 1).to(self.top.weight.device)

    def loss(self, number=0, **named):
        return (self(self.keys(number), **named).float() - 1).square().mean()

    def optimizer(self, parameters=None, **options):
        dense = torch.optim.SGD(parameters or self.parameters(), lr=RATE, **options)
        return heterps.Optimizer(self, dense) if self.ours else dense

    def values(self):
        if self.ours:
            rows = [self.both.comm.find(name, KEYS)[0] for name in "abc"]
        else:
            rows = [table.weight.float() for table in (*self.both.values(), self.apart)]
        return [*rows, self.top.weight.float()]


def train(net, optimizer=None, between=lambda: None, steps=2):
    optimizer, results = optimizer or net.optimizer(), []
    for number in range(steps):
        net.loss(number).backward()
        results.append(between())
        optimizer.step()
        optimizer.zero_grad()
    return [result for result in results if isinstance(result, torch.Tensor)]


def with_gradients(change):
    """A habit that does something to each parameter between backward and step."""
    return lambda net: train(net, between=lambda: [change(p) for p in net.parameters()])


def measuring(measure):
    return lambda net: train(net, between=lambda: sum(measure(p.grad) for p in net.parameters()))


def between(call):
    return lambda net: train(net, between=lambda: call(net))


def then_training(call):
    def habit(net):
        call(net)
        train(net)

    return habit


def scheduled(make):
    def habit(net):
        optimizer = net.optimizer()
        scheduler = make(optimizer)
        for _ in range(4):
            train(net, optimizer, steps=1)
            scheduler.step(*[1.0] * isinstance(scheduler, lr_scheduler.ReduceLROnPlateau))

    return habit


# Freezing.


def freezing_and_thawing(net):
    optimizer = net.optimizer()
    for frozen in (net.both, net.apart):
        frozen.requires_grad_(False)
        train(net, optimizer, lambda: utils.clip_grad_norm_(net.parameters(), 0.1))
        assert not any(p.requires_grad or p.grad is not None for p in frozen.parameters())
        net.requires_grad_(True)
    train(net, optimizer)


def freezing_by_attribute(net):
    for parameter in net.apart.parameters():
        parameter.requires_grad = False
    train(net, net.optimizer([p for p in net.parameters() if p.requires_grad]))


def freezing_around_backward(net):
    """A gradient that was made before the freeze is still applied, and a later one is not made."""
    optimizer = net.optimizer()
    train(net, optimizer, lambda: net.requires_grad_(False), steps=1)
    loss = net.requires_grad_(True).loss()
    net.apart.requires_grad_(False)
    loss.backward()
    optimizer.step()


def frozen_in_eval_with_a_torch_optimizer(net):
    for module in (net.both, net.apart):
        module.requires_grad_(False)
    train(net.eval(), torch.optim.AdamW(net.parameters()))


def saliency_in_eval(net):
    optimizer = net.optimizer()
    net.eval().loss().backward()
    seen = net.top.weight.grad.clone()
    net.train().zero_grad()
    return [seen, *train(net, optimizer)]


# Gradients.


def scaled(net, scaler_step):
    optimizer, scaler = net.optimizer(), torch.amp.GradScaler(net.top.weight.device.type)
    scaler.scale(net.loss()).backward()
    scaler_step(scaler, optimizer)


def unscaled_and_clamped(scaler, optimizer):
    scaler.unscale_(optimizer)
    utils.clip_grad_value_([p for group in optimizer.param_groups for p in group["params"]], 0.01)
    scaler.step(optimizer)


def clamped_between_two_backwards(net):
    optimizer = net.optimizer()
    for number in range(2):
        net.loss(number).backward()
        utils.clip_grad_norm_(net.parameters(), 0.5)
        utils.clip_grad_value_(net.parameters(), 0.02)
    norm = utils.get_total_norm([p.grad for p in net.parameters()])
    optimizer.step()
    return [norm]


def assigned(change):
    return with_gradients(lambda p: setattr(p, "grad", change(p.grad)))


def divided_in_place(parameter):
    parameter.grad /= 4
    parameter.grad.data *= -0.5


def kept_gradients(net):
    optimizer = net.optimizer()
    net.loss().backward()
    kept = [p.grad for p in net.parameters()]
    optimizer.zero_grad()
    net.loss(1).backward()
    for parameter, grad in zip(net.parameters(), kept, strict=True):
        parameter.grad = grad


def norm_after_the_step(net):
    net.loss().backward()
    net.optimizer().step()
    return [p.grad.norm() for p in net.parameters() if p.grad is not None]


# Optimizers.


def two_optimizers(step):
    def habit(net):
        first, second = net.optimizer(), torch.optim.SGD(net.parameters(), lr=RATE)
        scaler = torch.amp.GradScaler(net.top.weight.device.type)
        scaler.scale(net.loss()).backward()
        step(scaler, first, second)

    return habit


def stepped_by_two_of_ours(net):
    optimizers = net.optimizer(), net.optimizer()
    net.loss().backward()
    for optimizer in optimizers:
        optimizer.step()


def optimizers_in_turn(net):
    """Each keeps its own rate, and a new one starts from the configured rate."""
    slow = net.optimizer()
    for group in slow.param_groups:
        group["lr"] = RATE / 10
    train(net, slow)
    for optimizer in (net.optimizer(), slow):
        train(net, optimizer)


def setting_every_group(**settings):
    def habit(net):
        optimizer = net.optimizer()
        for group in optimizer.param_groups:
            group.update(settings)
        train(net, optimizer)

    return habit


def adding_a_group(add):
    def habit(net):
        first = [*net.both.parameters(), *net.apart.parameters(), net.top.bias]
        optimizer = net.optimizer(first)
        add(optimizer, {**optimizer.param_groups[0], "params": [net.top.weight]})
        optimizer.param_groups[-1]["lr"] = RATE / 7
        train(net, optimizer)

    return habit


def resuming_with_a_scheduler_and_an_added_group(net):
    def build():
        optimizer = net.optimizer([*net.both.parameters(), *net.apart.parameters(), net.top.bias])
        optimizer.add_param_group({"params": [net.top.weight], "lr": RATE / 2, "momentum": 0.5})
        return optimizer, lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    pair = build()
    for _ in range(3):
        train(net, pair[0])
        pair[1].step()
        states, pair = copy.deepcopy([each.state_dict() for each in pair]), build()
        for each, state in zip(pair, states, strict=True):
            each.load_state_dict(state)


def state_hooks(net):
    optimizer, seen = net.optimizer(), []

    def halve(_, state):
        return state | {"param_groups": [g | {"lr": g["lr"] / 2} for g in state["param_groups"]]}

    optimizer.register_state_dict_pre_hook(lambda _: seen.append(1))
    optimizer.register_state_dict_post_hook(halve)
    optimizer.register_load_state_dict_pre_hook(halve)
    optimizer.register_load_state_dict_post_hook(lambda _: seen.append(2))
    optimizer.load_state_dict(optimizer.state_dict())
    return [torch.tensor(seen), *train(net, optimizer)]


# Autograd.


def backward_for(choose):
    def habit(net):
        net.loss().backward(inputs=list(choose(net)))
        net.optimizer().step()

    return habit


def backward_for_an_output(net):
    out = net.apart(net.keys())
    out.square().sum().backward(inputs=[out])
    net.optimizer().step()
    return [out.grad]


def gradient_penalty(net):
    out = net.bags(net.keys())
    score = (out.tanh() @ net.top.weight[0, :8]).sum()
    (slope,) = torch.autograd.grad(score, out, create_graph=True)
    (score + slope.square().sum()).backward()
    net.optimizer().step()


def gradient_of_weights(net, twice):
    weights = torch.linspace(0, 1, 24, device=net.top.weight.device, requires_grad=True)
    loss = net.loss(weights=weights)
    (slope,) = torch.autograd.grad(loss, weights, create_graph=True)
    (loss + slope.square().sum() if twice else loss).backward()
    net.optimizer().step()
    return [slope, weights.grad]


def outputs_changed_in_place(net):
    pooled, rows = net.bags(net.keys()), net.apart(net.keys())
    rows[0] = 0
    (pooled.mul_(2).relu_().sum() + rows.add_(1).square().sum()).backward()
    net.optimizer().step()


def hooks_on_modules_and_outputs(net):
    seen = []
    net.apart.register_forward_hook(lambda _, inputs, out: out * 2)
    net.apart.register_full_backward_hook(lambda _, grads, outs: seen.append(outs[0]))
    net.apart.register_forward_hook(lambda _, i, out: out.register_hook(torch.neg) and None)
    train(net)
    return seen


def functional(choose):
    def habit(net):
        given = {name: choose(parameter) for name, parameter in net.named_parameters()}
        torch.func.functional_call(net, given, net.keys()).sum().requires_grad_().backward()
        net.optimizer().step()

    return habit


def forward_mode(net):
    weights = torch.ones(24, device=net.top.weight.device)
    with torch.no_grad(), torch.autograd.forward_ad.dual_level():
        out = net(net.keys(), torch.autograd.forward_ad.make_dual(weights, weights))
        return [torch.autograd.forward_ad.unpack_dual(out).tangent]


# Modules.


def cast_to(dtype):
    def habit(net):
        out = net.to(dtype).apart(net.keys())
        assert net(net.keys()).dtype == out.dtype == dtype
        return [out]

    return habit


def copied(duplicate):
    def habit(net):
        net.apart.requires_grad_(False)
        other = duplicate(net)
        train(other)
        return other.values()

    return habit


def reloaded(net):
    torch.save(net.state_dict(), file := io.BytesIO())
    optimizer = net.optimizer()
    train(net, optimizer)
    net.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    train(net, optimizer, steps=1)


def averaged(net):
    average = swa_utils.AveragedModel(net, multi_avg_fn=swa_utils.get_ema_multi_avg_fn())
    train(net, between=lambda: average.update_parameters(net))


def backed_up(net):
    train(net)
    return [parameter.detach().clone() for parameter in net.parameters()]


def compiled_step(net):
    optimizer = net.optimizer()

    @torch.compile(backend="aot_eager")
    def step(keys):
        net(keys).square().mean().backward()
        norm = utils.clip_grad_norm_(net.parameters(), 0.1)
        optimizer.step()
        net.zero_grad()
        return norm

    torch.compiler.reset()
    return [step(net.keys(number)) for number in range(2)]


def compiled_penalty(net):
    torch.compiler.reset()
    torch.compile(lambda: sum(p.pow(2).sum() for p in net.parameters()), backend="aot_eager")()


def beside_a_parameter_of_the_outputs_size(net):
    """Autograd gives the lookup and that parameter gradients that share their memory."""
    optimizer = net.optimizer()
    (net.apart(net.keys()[:2]) + net.top.weight.view(2, 2, 4)).square().sum().backward()
    for parameter in (*net.top.parameters(), *net.apart.parameters()):
        if parameter.grad is not None:
            parameter.grad.data.div_(4)
    optimizer.step()


def one_bad_row_mended(net):
    optimizer, out = net.optimizer(), net.apart(net.keys()[:, 0])
    out.backward(torch.ones_like(out).index_fill(0, net.keys()[:1, 0], torch.nan))
    for parameter in net.apart.parameters():
        parameter.grad.div_(4).nan_to_num_()
    optimizer.step()


def penalty_on_the_gradients_norm(net):
    net.loss().backward(create_graph=True)
    sum(parameter.grad.norm() for parameter in net.parameters()).backward()


def warm_start_by_shape(net):
    saved = copy.deepcopy(net.state_dict())
    if net.ours:
        net.both.reset_parameters()
    own = net.state_dict()
    net.load_state_dict(own | {k: v for k, v in saved.items() if v.shape == own[k].shape})


def has_it_changed(net):
    before = [parameter.detach().clone() for parameter in net.parameters()]
    train(net)
    return list(map(torch.equal, before, net.parameters()))


def stepping_the_inner_optimizer(net):
    optimizer = net.optimizer()
    train(net, getattr(optimizer, "dense", optimizer))


def a_named_group_for_a_table(net):
    own = {"params": net.apart.parameters(), "name": "c"}
    optimizer = net.optimizer([own, {"params": [*net.both.parameters(), *net.top.parameters()]}])
    optimizer.load_state_dict(optimizer.state_dict())
    train(net, optimizer)


def initialized(chosen):
    return lambda net: [nn.init.zeros_(p) for name, p in net.named_parameters() if chosen(name, p)]


EQUAL = {
    "freezing and thawing": freezing_and_thawing,
    "freezing by attribute": freezing_by_attribute,
    "freezing around backward": freezing_around_backward,
    "frozen in eval, with a torch optimizer": frozen_in_eval_with_a_torch_optimizer,
    "saliency in eval": saliency_in_eval,
    "clipping by value": between(lambda net: utils.clip_grad_value_(net.parameters(), 0.01)),
    "clipping by value, foreach": between(
        lambda net: utils.clip_grad_value_(net.parameters(), 0.01, foreach=True)
    ),
    "clipping by norm, foreach": between(
        lambda net: utils.clip_grad_norm_(net.parameters(), 0.1, foreach=True)
    ),
    "clipping one module by norm": between(
        lambda net: utils.clip_grad_norm_(net.tied.parameters(), 0.01)
    ),
    "clipping one module by value": between(
        lambda net: utils.clip_grad_value_(net.tied.parameters(), 0.01)
    ),
    "unscaling and then clamping": lambda net: scaled(net, unscaled_and_clamped),
    "clamping between two backwards": clamped_between_two_backwards,
    "dividing gradients in place": with_gradients(divided_in_place),
    "assigning a scaled gradient": assigned(lambda grad: 0.5 * grad),
    "assigning a clamped gradient": assigned(lambda grad: torch.clamp(grad, min=-0.01)),
    "replacing NaN": with_gradients(lambda p: p.grad.mul_(torch.nan).nan_to_num_(0.25)),
    "logging norms": measuring(lambda grad: grad.data.norm(2) ** 2),
    "logging squares": measuring(lambda grad: (grad.detach().view(-1) ** 2).sum()),
    "looking for NaN": measuring(lambda grad: torch.isnan(grad).any()),
    "optimizers in turn": optimizers_in_turn,
    "weight decay in every group": setting_every_group(weight_decay=0.5),
    "a rate that is a tensor": setting_every_group(lr=torch.tensor(0.03)),
    "add_param_group": adding_a_group(lambda optimizer, group: optimizer.add_param_group(group)),
    "appending a group": adding_a_group(lambda optimizer, g: optimizer.param_groups.append(g)),
    "resuming with an added group": resuming_with_a_scheduler_and_an_added_group,
    "the optimizer's state hooks": state_hooks,
    "cosine restarts": scheduled(lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 2)),
    "a plateau": scheduled(lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=0)),
    "SWALR": scheduled(lambda o: swa_utils.SWALR(o, 0.01, 2)),
    "a sequence of schedulers": scheduled(
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LinearLR(o), lr_scheduler.ExponentialLR(o, 0.5)], [2]
        )
    ),
    "backward for all parameters": backward_for(lambda net: net.parameters()),
    "backward for the dense ones": backward_for(lambda net: net.top.parameters()),
    "backward for one module": backward_for(lambda net: net.apart.parameters()),
    "backward for an output": backward_for_an_output,
    "a gradient penalty": gradient_penalty,
    "the gradient of weights": lambda net: gradient_of_weights(net, twice=False),
    "outputs changed in place": outputs_changed_in_place,
    "hooks on modules and outputs": hooks_on_modules_and_outputs,
    "functional_call with the same parameters": functional(lambda parameter: parameter),
    "a cast to bfloat16": cast_to(torch.bfloat16),
    "a cast to float64": cast_to(torch.float64),
    "a deep copy": copied(copy.deepcopy),
    "a pickle": copied(lambda net: pickle.loads(pickle.dumps(net))),
    "loading an earlier state": reloaded,
    "a compiled step": compiled_step,
    "beside a parameter of the output's size": beside_a_parameter_of_the_outputs_size,
    "scaling and then mending one bad row": one_bad_row_mended,
    "a named group for a table": a_named_group_for_a_table,
    "the norm of a copy": measuring(
        lambda grad: grad.detach().clone().double().norm().float() ** 2
    ),
    "inputs like the first parameter": lambda net: [
        torch.ones(2).type_as(next(net.to(torch.float64).parameters()))
    ],
}

OURS, DENSE = r"heterps\.Optimizer", r"heterps\.dense_parameters"
REFUSED = {
    "a torch optimizer over what requires gradients": (
        lambda net: train(net, torch.optim.Adam(p for p in net.parameters() if p.requires_grad)),
        OURS,
    ),
    "a foreach optimizer": (
        lambda net: train(net, torch.optim.AdamW(net.parameters(), foreach=True)),
        OURS,
    ),
    "a fused optimizer": (
        lambda net: train(net, torch.optim.SGD(net.parameters(), fused=True)),
        OURS,
    ),
    "LBFGS": (
        lambda net: torch.optim.LBFGS(net.parameters(), max_iter=1).step(
            lambda: net.loss().backward() or 0
        ),
        OURS,
    ),
    "a second optimizer, unscaled": (
        two_optimizers(lambda scaler, *both: [scaler.unscale_(each) for each in both]),
        f"unscaled twice.*{DENSE}",
    ),
    "a second optimizer, stepped": (
        two_optimizers(lambda scaler, *both: [scaler.step(each) for each in both]),
        DENSE,
    ),
    "a second heterps.Optimizer": (stepped_by_two_of_ours, "one optimizer"),
    "maximize": (lambda net: net.optimizer(maximize=True), "negate the loss"),
    "adding a table's group": (
        lambda net: net.optimizer([net.top.bias]).add_param_group(
            {"params": net.apart.parameters()}
        ),
        "a group of its own",
    ),
    "training in eval": (lambda net: train(net.eval()), r"train\(\).*requires_grad_\(False\)"),
    "freezing part of a module": (
        then_training(lambda net: net.tied.requires_grad_(False)),
        r"only \['b'\].*comm\.freeze",
    ),
    "zero_grad of one module": (between(lambda net: net.apart.zero_grad()), "on the optimizer"),
    "an L2 penalty": (lambda net: sum(p.pow(2).sum() for p in net.parameters()), "weight_decay"),
    "a compiled L2 penalty": (compiled_penalty, "weight_decay"),
    "a penalty on the gradient's norm": (penalty_on_the_gradients_norm, "module's output"),
    "a warm start by shape": (warm_start_by_shape, "all of a table's tensors"),
    "loading named_parameters": (
        lambda net: net.load_state_dict(dict(net.named_parameters()), strict=False),
        r"save state_dict\(\)",
    ),
    "writing to a state_dict": (
        lambda net: [tensor.copy_(tensor * 2) for tensor in net.state_dict().values()],
        "use load_state_dict",
    ),
    "comparing with a clone": (has_it_changed, DENSE),
    "stepping the inner optimizer": (stepping_the_inner_optimizer, f"step the {OURS}"),
    "a dense group with a table's own rate": (
        lambda net: net.optimizer([{"params": net.apart.parameters(), "lr": 0.0}]),
        "give the rule that setting",
    ),
    "maximize in every group": (setting_every_group(maximize=True), "negate the loss"),
    "a mask on gradients": (with_gradients(lambda p: p.grad.mul_(torch.ones_like(p))), DENSE),
    "make_fx": (lambda net: make_fx(net)(net.keys()), "for_inference"),
    "an average of the model": (averaged, "dense submodules"),
    "a backup of the parameters": (backed_up, DENSE),
    "parameters_to_vector": (lambda net: utils.parameters_to_vector(net.parameters()), DENSE),
    "initializing matrices": (initialized(lambda name, p: p.dim() > 1), "init="),
    "initializing by name": (initialized(lambda name, p: name.endswith("weight")), "init="),
    "writing through .data": (lambda net: [p.data.mul_(2) for p in net.parameters()], "build_ps"),
    "tying a weight": (
        lambda net: setattr(net.apart, "weight", nn.Parameter(torch.ones(12, 4))),
        "share=",
    ),
    "a hook on a parameter": (
        lambda net: [p.register_hook(print) for p in net.parameters()],
        DENSE,
    ),
    "clipping by the largest element": (
        between(lambda net: utils.clip_grad_norm_(net.parameters(), 1, torch.inf)),
        "L2 norm",
    ),
    "noise on gradients": (with_gradients(lambda p: p.grad.add_(torch.ones_like(p))), DENSE),
    "the mean of a gradient": (measuring(lambda grad: grad.square().mean()), DENSE),
    "assigning a new gradient": (assigned(torch.ones_like), DENSE),
    "gradients kept past zero_grad": (kept_gradients, DENSE),
    "a norm after the step": (norm_after_the_step, "before those"),
    "autograd.grad": (lambda net: torch.autograd.grad(net.loss(), list(net.parameters())), DENSE),
    "backward for part of a module": (backward_for(lambda net: net.tied.parameters()), "give all"),
    "a penalty on the gradient of weights": (
        lambda net: gradient_of_weights(net, twice=True),
        "EmbeddingCollection",
    ),
    "forward-mode derivatives of weights": (forward_mode, "EmbeddingCollection"),
    "functional_call with other parameters": (functional(lambda p: p.detach()), DENSE),
    "torch.func.grad": (
        lambda net: torch.func.grad(
            lambda given: torch.func.functional_call(net, given, net.keys()).sum()
        )(dict(net.named_parameters())),
        DENSE,
    ),
    "vmap": (lambda net: torch.vmap(net.apart)(net.keys()), "outside the transform"),
    "shared memory": (lambda net: net.cpu().share_memory(), "torchrun"),
    "the meta device": (lambda net: net.to("meta"), "use 'cpu' or 'cuda'"),
    "symbolic tracing": (lambda net: torch.fx.symbolic_trace(net.apart), "for_inference"),
}
if hasattr(torch.jit, "trace"):  # The newest torch has none.
    REFUSED["jit.trace"] = (lambda net: torch.jit.trace(net, net.keys()), "for_inference")


@pytest.mark.filterwarnings("ignore:.*(backward hook|create_graph|jit|[Tt]race)")
@pytest.mark.parametrize("name", [*EQUAL, *REFUSED])
def test_a_habit_gives_what_it_gives_with_torchs_embedding_or_names_the_remedy(device, name):
    habit, remedy = (EQUAL[name], None) if name in EQUAL else REFUSED[name]
    net, twin = Net(device, ours=True), Net(device, ours=False)
    before, expected = copy.deepcopy(twin.values()), habit(twin)
    errors = heterps.StateError, ValueError
    with pytest.raises(errors, match=remedy) if remedy else contextlib.nullcontext():
        found = habit(net)
    if remedy is None:
        assert expected or not all(map(torch.equal, before, twin.values())), "it does nothing"
        tolerance = {"rtol": 2**-8, "atol": 0} if "bfloat16" in name else {}
        torch.testing.assert_close(net.values(), twin.values(), **tolerance)
        torch.testing.assert_close(found, expected)


def test_reset_parameters_starts_a_modules_tables_afresh_and_there_is_no_weight(device):
    net = Net(device, ours=True)
    first = net.apart(KEYS).detach()
    train(net)
    net.apart.reset_parameters()
    assert [net.both.comm.size(name) for name in "abc"] == [12, 12, 0]
    assert torch.equal(net.apart(KEYS), first)
    with pytest.raises(AttributeError, match=r"requires_grad_\(False\)"):
        net.apart.weight.requires_grad = False
