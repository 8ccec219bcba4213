import numpy as np
import pytest

from neonish import autograd, initializers, layers, ops
from neonish.data import ArrayIterator
from neonish.initializers import Constant, Gaussian, IdentityInit, Initializer, Orthonormal
from neonish.layers import (
    LRN,
    Affine,
    BranchNode,
    Conv,
    DataTransform,
    Deconv,
    GeneralizedCost,
    GeneralizedCostMask,
    Layer,
    Linear,
    LookupTable,
    MergeBroadcast,
    MergeMultistream,
    Multicost,
    Pooling,
    Reshape,
    Sequential,
    SingleOutputTree,
    SkipNode,
    Tree,
)
from neonish.layers.describe import describe
from neonish.models import Model
from neonish.optimizers import GradientDescentMomentum
from neonish.transforms import (
    Accuracy,
    CrossEntropyBinary,
    CrossEntropyMulti,
    Identity,
    Normalizer,
    PrecisionRecall,
    Softmax,
    SumSquared,
)
from tests.neon.helpers import assert_close, gradients, normal


def test_three_dimensional_convolution_and_pooling(backend):
    net = Sequential(
        [Conv((2, 3, 3, 4), Constant(1), padding=1, strides={"str_d": 2}), Pooling((2, 2, 2))]
    )
    y = net(np.ones((1, 2, 4, 4, 6)))
    assert y.shape == (1, 4, 1, 2, 3)
    assert (y.get() == 2 * 2 * 3 * 3).all()


def test_a_deconvolution_is_named_and_sized_as_documented(cpu):
    deconv = Deconv((3, 2, 5), strides=2, padding=1, dilation=2, bias=Constant(1), name="up")
    assert [layer.name for layer in deconv] == ["up", "up_bias"]
    assert deconv(normal(2, 3, 4, 4)).shape == (2, 5, 9, 7)


@pytest.mark.parametrize("op, reduce", [("max", np.max), ("avg", np.mean)])
def test_pooling_across_channels(backend, op, reduce):
    x = normal(2, 6, 4, 4)
    wanted = reduce(x.reshape(2, 2, 3, 2, 2, 2, 2), (2, 4, 6))
    assert_close(Pooling({"J": 3, "R": 2, "S": 2}, op)(x), wanted)


def test_reshape_reads_two_sizes_as_features_and_steps(cpu):
    x = normal(2, 12)
    sequence = Reshape((3, -1))(x)
    assert_close(sequence, x.reshape(2, 3, 4).transpose(0, 2, 1))
    assert_close(Reshape((0, 2, 2))(sequence), x.reshape(2, 3, 2, 2))


def test_a_data_transform_passes_no_gradient(cpu):
    x = cpu.array([[64.0]])
    x.attach_grad()
    with autograd.record():
        y = DataTransform(Normalizer())(x)
    assert float(y) == 0.5 and not y.requires_grad


@pytest.mark.parametrize("shape", [(2, 3), (2, 3, 1), (2, 1, 3)])
def test_a_lookup_table_takes_neons_forms_of_ids(cpu, shape):
    table, ids = LookupTable(5, 2, Gaussian(), pad_idx=4), np.array([[0, 4, 0], [1, 2, 4]])
    x = ids.reshape(shape).astype(float)
    assert_close(table(x), table.W.get()[ids])
    assert not table.W.get()[4].any()
    assert gradients(table, lambda: table(x))[0][:, 0].tolist() == [2, 1, 1, 0, 0]


@pytest.mark.parametrize(
    "id, message",
    [(0.5, "not a whole number in row 1"), (5, "id 5 in row 1"), (2**24 + 1, "as integers")],
)
def test_a_bad_token_id_is_named(backend, id, message):
    with pytest.raises(ValueError, match=message):
        Model([LookupTable(5, 2)]).get_outputs(np.array([[1.0, 2.0], [3.0, id]]))


def test_update_false_freezes_a_layer_and_identity_init_does_not(cpu):
    table, fixed, free = LookupTable(3, 4, update=False), Linear(3, IdentityInit()), Linear(2)
    Sequential([table, fixed, free])(np.array([[0, 1]]))
    assert [layer.W.frozen for layer in (table, fixed, free)] == [True, False, False]
    assert_close(fixed.W, np.eye(3, 4))


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_orthonormal(cpu, shape):
    W = Layer().initial_values(shape, Orthonormal(2))
    assert_close(np.linalg.svd(W)[1], [2, 2, 2])


def test_an_initializer_of_neons_kind_fills_neons_matrices(cpu):
    class Counting(Initializer):
        def fill(self, param):
            rows, columns = param.shape
            param[:] = self.be.array(np.arange(rows * columns).reshape(rows, columns))

    (conv,) = Conv((1, 2, 3), Counting(), bias=Counting())
    conv(normal(1, 1, 2, 2))
    assert conv.W.get().reshape(3, 2).tolist() == [[0, 3], [1, 4], [2, 5]]
    assert conv.weight_bias.get().tolist() == [0, 1, 2]
    linear = Linear(2, initializers.Array(cpu.array([[1.0], [2.0]])))
    assert_close(linear(np.array([[3.0]])), [[3, 6]])


def test_merges_join_in_neons_order(cpu):
    image, sequence = normal(2, 2, 3, 3), normal(2, 4, 3)
    stacked = MergeMultistream([SkipNode(), SkipNode()], "stack")([image, sequence])
    assert_close(stacked, np.hstack([image.reshape(2, -1), sequence.swapaxes(1, 2).reshape(2, -1)]))
    led = MergeMultistream([SkipNode(), SkipNode()], "recurrent")([sequence[:, 3], sequence])
    assert_close(led, sequence[:, [3, 0, 1, 2, 3]])


def test_alphas_scale_what_a_branch_hands_back_but_not_its_own_gradient(cpu):
    def net(kind):
        stem, left, right = (Linear(1, Constant(w)) for w in (1, 2, 3))
        if kind is Tree:
            node = BranchNode("fork")
            return Tree([[stem, node, left], [BranchNode("fork"), right]], alphas=[0.5, 10])
        return Sequential([stem, MergeBroadcast([left, right], "stack", alphas=[0.5, 10])])

    for made in map(net, (Tree, MergeBroadcast)):
        found = gradients(made, lambda made=made: sum(y.sum() for y in made(np.ones((1, 1)))))
        assert [g.item() for g in found] == [0.5 * 2 + 10 * 3, 1, 1]


def test_a_branched_model_trains_on_the_weighted_costs_and_predicts_with_its_trunk(backend):
    node = BranchNode()
    trunk, branch = [Affine(4), node, Affine(3, activation=Softmax())], [node, Affine(3)]
    model = Model(SingleOutputTree([trunk, branch]))
    x, t = normal(6, 5), np.arange(6) % 3
    costs = [GeneralizedCost(CrossEntropyMulti()), GeneralizedCost(SumSquared())]
    with autograd.train_mode():
        each = [float(cost(y, t)) for cost, y in zip(costs, model(x), strict=True)]
    data, both = ArrayIterator(x, t, nclass=3), Multicost(costs, weights=[2, 0.25])
    assert model.get_outputs(data).shape == (6, 3)
    assert_close(model.eval(data, both), each[:1])
    assert_close(model.eval(data, Accuracy()), [(model.get_outputs(data).argmax(1) == t).mean()])
    history = model.fit(data, both, GradientDescentMomentum(0.01, 0), 2)
    assert_close(history.costs[0], 2 * each[0] + 0.25 * each[1])
    assert history.costs[1] < history.costs[0]


@pytest.mark.parametrize(
    "activation, costfunc",
    [
        (ops.softmax, CrossEntropyMulti()),
        (ops.sigmoid, CrossEntropyBinary()),
        (Identity(), SumSquared()),
    ],
)
@pytest.mark.parametrize("mask_shape", [(2, 3), (2, 3, 4)])
def test_a_masked_cost_has_neons_value_and_error(cpu, activation, costfunc, mask_shape):
    logits, t = cpu.array(normal(2, 3, 4)), np.eye(4)[[[0, 1, 2], [3, 0, 1]]]
    rows = np.array([[1.0, 0, 1], [0, 0, 1]])
    mask = rows if len(mask_shape) == 2 else np.broadcast_to(rows[..., None], mask_shape)
    logits.attach_grad()
    with autograd.record():
        y = activation(logits)
        terms = GeneralizedCostMask(costfunc, weights=2).terms(y, (t, mask))
    terms.objective.backward()
    assert_close(terms.total / terms.rows, 2 * (costfunc(y, t).get() * rows).mean())
    assert_close(logits.grad, 2 * rows[..., None] * (y.get() - t))


def test_neons_own_training_loop_takes_the_step_that_fit_takes(make_backend):
    x, t, weights = normal(4, 3), np.eye(2)[[0, 1, 1, 0]], []
    cost = GeneralizedCost(CrossEntropyMulti())
    for by_hand in (True, False):
        make_backend(batch_size=4)
        model = Model([Affine(2, bias=Constant(0), activation=Softmax())])
        optimizer = GradientDescentMomentum(0.1, 0.9)
        if by_hand:
            y = model.fprop(x)
            reported = cost.get_cost(y, t)
            model.bprop(cost.get_errors(y, t))
            optimizer.optimize(model.layers.layers, epoch=0)
        else:
            assert_close(reported, [model.fit([(x, t)], cost, optimizer, 1).costs])
        weights.append(model.layers.layers[0].W.get())
    assert_close(*weights)


def test_precision_and_recall(cpu):
    y, t = np.array([[0.9, 0.1], [0.6, 0.4], [0.2, 0.8]]), np.array([0, 1, 1])
    assert_close(PrecisionRecall(2)(y, t), [0.75, 0.75])
    assert_close(PrecisionRecall(2, False)(y, t), [(0.9 / 1.7 + 1.2 / 1.3) / 2, (0.9 + 0.6) / 2])


def test_a_model_prints_in_neons_words(cpu):
    model = Model([Pooling(2, name="p"), Affine(3, activation=Softmax(), name="fc")])
    assert "\tLinear Layer 'fc'\n" in describe(model)
    model.initialize((2, 4, 4))
    assert str(model).splitlines() == [
        "Network Layers:",
        "Sequential",
        "\tPooling Layer 'p': 2 x (4x4) inputs, 2 x (2x2) outputs",
        "\tLinear Layer 'fc': 8 inputs, 3 outputs",
        "\tActivation Layer 'fc_Softmax': Softmax",
    ]


@pytest.mark.parametrize(
    "attempt, message",
    [
        (lambda: LRN(4), "depth is odd"),
        (lambda: LookupTable(5, 2, pad_idx=5), "no pad_idx 5"),
        (lambda: Tree([[Linear(1)], [Linear(1)]]), "branch 1 must begin with a BranchNode"),
        (lambda: MergeBroadcast([Linear(1)], "width"), "merge is"),
        (
            lambda: MergeBroadcast([Pooling(2), SkipNode()], "depth")(normal(1, 1, 4, 4)),
            "joined in",
        ),
        (lambda: MergeMultistream([Linear(1), Linear(1)], "stack")(normal(2, 2)), "as many inputs"),
        (lambda: layers.RecurrentLast()(normal(2, 2)), "is a sequence"),
        (lambda: layers.DeepBiRNN(2, batch_norm=True), "not supported; put a BatchNorm"),
        (lambda: GeneralizedCostMask(SumSquared())(normal(2, 2), normal(2, 2)), "a pair"),
        (lambda: Reshape((5, -1))(normal(2, 6)), "do not fill"),
        (lambda: layers.BatchNorm(rho=2), "rho lies in"),
        (lambda: layers.BatchNorm(eps=-1), "eps cannot be negative"),
        (lambda: layers.Bias()(normal(3)), "the first axis counts the samples"),
        (lambda: layers.LayerNorm()(normal(3)), "the first axis counts the samples"),
        (lambda: layers.Tree([[]]), "branch 0 is empty"),
        (lambda: layers.Conv((3, 3, 4), groups=0), "groups must be a positive"),
    ],
)
def test_mistakes_are_explained(cpu, attempt, message):
    with pytest.raises(ValueError, match=message):
        attempt()


def test_a_layers_buffers_name_their_alternative():
    with pytest.raises(AttributeError, match=r"use model\.get_outputs"):
        _ = Linear(1).outputs


@pytest.mark.parametrize("base", [Layer, SkipNode])
def test_a_layer_written_for_neon_is_told_how_to_port(cpu, base):
    class Old(base):
        def fprop(self, inputs, inference=False):
            return inputs

    with pytest.raises(NotImplementedError, match=r"become build\(in_shape\) and forward"):
        Old()(normal(1, 1))
