"""A `Preset`, fitted to another number of envs, or converted from another trainer's config. See docs/training.md."""

import math
from typing import Any, NamedTuple

_MIN_MINIBATCH_SIZE = 32
_ACTIVATIONS = ("tanh", "relu", "elu", "swish")
_ANY_STD = 1e-6, 1e6  # rsl_rl's default std_range
_EXACT_KL = "the exact KL (estimated from samples here)"
_WHOLE_BATCH = "advantages standardised over the whole batch"


class Preset(NamedTuple):
    """Where training on a task starts from.

    Attributes:
        settings: The agent's fields and their values.
        env_options: Keywords for `fenv.make`.
        source: Where the settings came from, as a phrase to print.
        not_carried_over: What the source does and these settings do not.
    """

    settings: dict[str, Any]
    env_options: dict[str, Any]
    source: str
    not_carried_over: tuple[str, ...] = ()


def scaled_for_cpu(preset: Preset, num_envs: int) -> Preset:
    """At most `num_envs` envs, for as many updates as before."""
    published, total_steps = preset.settings["num_envs"], preset.settings["total_steps"]
    if published <= num_envs:
        return preset
    preset = with_num_envs(preset, num_envs)
    return preset._replace(
        settings=preset.settings | {"total_steps": total_steps * num_envs // published},
        source=f"{preset.source}, scaled down for a CPU from {published:,} envs to {num_envs:,}",
    )


def with_num_envs(preset: Preset, num_envs: Any) -> Preset:
    """Another number of envs, with fewer minibatches if they would otherwise be unequal or tiny."""
    if not (isinstance(num_envs, int) and num_envs > 0):  # not given, or for the agent to refuse
        return preset
    settings = preset.settings
    samples = num_envs * settings["num_steps"]
    sequences = samples // settings.get("sequence_length", settings["num_steps"] if "memory_size" in settings else 1)
    most = max(1, min(settings["num_minibatches"], samples // _MIN_MINIBATCH_SIZE))
    minibatches = next(count for count in range(most, 0, -1) if sequences % count == 0)
    return preset._replace(settings=settings | {"num_envs": num_envs, "num_minibatches": minibatches})


def _sizes(*values: int) -> dict[str, Any]:
    return dict(zip(("total_steps", "num_envs", "num_steps", "num_epochs", "num_minibatches"), values, strict=True))


def _preset(settings: dict[str, Any], clip_actions: Any, source: str, missing: dict[str, Any]) -> Preset:
    """`missing` maps what fenv lacks to whether the config asks for it."""
    if settings["activation"] not in _ACTIVATIONS:
        missing[f"the activation {settings['activation']} (elu here)"], settings["activation"] = True, "elu"
    if settings["critic_hidden_sizes"] == settings["hidden_sizes"]:  # so that --hidden-sizes still sets both
        settings["critic_hidden_sizes"] = None
    env_options = {"clip_actions": float(clip_actions)} if clip_actions and clip_actions < math.inf else {}
    return Preset(settings, env_options, source, tuple(phrase for phrase, asked in missing.items() if asked))


def _given(config: dict[str, Any]) -> dict[str, Any]:
    """Without what is unset, which Isaac Lab writes as None or as an empty dict."""
    values = {name: _given(value) if isinstance(value, dict) else value for name, value in config.items()}
    return {name: value for name, value in values.items() if value not in (None, {})}


def _rsl_rl_network(config: dict[str, Any], role: str) -> dict[str, Any]:
    """The actor or the critic. Before rsl_rl 4, one `policy` describes both."""
    own = config.get(role) or {name.removeprefix(f"{role}_"): value for name, value in config["policy"].items()}
    return {"obs_normalization": config.get("empirical_normalization", False), **own}


def from_rsl_rl(config: dict[str, Any], num_envs: int, source: str) -> Preset:
    config = _given(config)
    ppo, steps, groups = config["algorithm"], config["num_steps_per_env"], config.get("obs_groups", {})
    actor, critic = _rsl_rl_network(config, "actor"), _rsl_rl_network(config, "critic")
    noise = actor.get("distribution_cfg", {})
    total_steps = config["max_iterations"] * steps * num_envs
    settings = _sizes(total_steps, num_envs, steps, ppo["num_learning_epochs"], ppo["num_mini_batches"])
    settings |= {name: ppo[name] for name in ("learning_rate", "gamma", "entropy_coef", "max_grad_norm")}
    settings |= {
        "gae_lambda": ppo["lam"],
        "clip_range": ppo["clip_param"],
        "clip_range_vf": ppo["clip_param"] if ppo["use_clipped_value_loss"] else math.inf,
        "value_coef": 2 * ppo["value_loss_coef"],  # fenv weighs half the squared error
        "adaptive_kl": ppo.get("desired_kl", 0.0) if ppo["schedule"] == "adaptive" else 0.0,
        "anneal_learning_rate": False,
        "hidden_sizes": tuple(actor["hidden_dims"]),
        "critic_hidden_sizes": tuple(critic["hidden_dims"]),
        "activation": actor["activation"],
        "share_encoder": ppo.get("share_cnn_encoders", False),
        "initial_log_std": math.log(noise.get("init_std", actor.get("init_noise_std", 1.0))),
        "normalize_observations": actor["obs_normalization"],
        "normalize_rewards": False,
        "stagger_episodes": config.get("init_at_random_ep_len", True),
    }
    # Without groups, fenv chooses as rsl_rl does: "policy", and for the critic "critic" if there is one.
    keys = {"actor_keys": groups.get("actor", groups.get("policy")), "critic_keys": groups.get("critic")}
    settings |= {name: tuple(value) for name, value in keys.items() if value}
    if "rnn_type" in actor:
        settings["memory_size"] = actor["rnn_hidden_dim"]
    memory = actor.get("rnn_num_layers", 1), actor.get("rnn_type", "gru")
    classes = [part.get("class_name", "") for part in (ppo, actor, critic, noise)]
    least_std, most_std = noise.get("std_range", _ANY_STD)
    learns_std = noise.get("learn_std", True)
    is_log_std = noise.get("std_type", actor.get("noise_std_type")) == "log"
    missing = {
        _WHOLE_BATCH: not ppo.get("normalize_advantage_per_mini_batch"),
        "separate gradient clipping for the actor and the critic": "actor" in config,
        _EXACT_KL: settings["adaptive_kl"],
        "learning the noise's deviation itself (its logarithm here)": learns_std and not is_log_std,
        "a fixed deviation of the noise (learnt here)": not learns_std,
        f"the noise's std_range of {least_std:g} to {most_std:g}": least_std > _ANY_STD[0] or most_std < _ANY_STD[1],
        "time-outs valued at the step before (at the final observation here)": True,
        "the critic's own obs_normalization": actor["obs_normalization"] != critic["obs_normalization"],
        "state-dependent noise": actor.get("state_dependent_std") or "Heteroscedastic" in classes[-1],
        "a {}-layer {} (one GRU here)".format(*memory): memory != (1, "gru"),
        "the CNN's layers": "cnn_cfg" in actor,
        f"the optimiser {ppo.get('optimizer')}": ppo.get("optimizer", "adam") != "adam",
        "symmetry augmentation": "symmetry_cfg" in ppo,
        "random network distillation": "rnd_cfg" in ppo,
        **{f"the task's own {name.rpartition(':')[2]}": ":" in name for name in classes},
    }
    return _preset(settings, config.get("clip_actions"), source, missing)


def from_rl_games(config: dict[str, Any], num_envs: int, source: str) -> Preset:
    params = _given(config["params"])
    ppo, network, wrapper = params["config"], params["network"], params.get("env", {})
    steps, central = ppo["horizon_length"], ppo.get("central_value_config")
    noise = network.get("space", {}).get("continuous", {})
    limits = ppo.get("max_epochs", -1) * steps * num_envs, int(ppo.get("max_frames", -1))  # -1 is no limit
    total_steps = min((limit for limit in limits if limit > 0), default=10**10)
    minibatches = max(1, steps * num_envs // ppo["minibatch_size"])
    groups, normalizes_value = wrapper.get("obs_groups", {}), ppo.get("normalize_value", False)
    actor_keys = tuple(groups.get("obs", ["policy"]))
    settings = _sizes(total_steps, num_envs, steps, ppo["mini_epochs"], minibatches)
    # YAML reads 3e-4 as text.
    settings |= {name: float(ppo[name]) for name in ("learning_rate", "gamma", "entropy_coef")}
    settings |= {
        "gae_lambda": ppo["tau"],
        "clip_range": ppo["e_clip"],
        "clip_range_vf": ppo["e_clip"] if ppo["clip_value"] else math.inf,
        "value_coef": float(ppo["critic_coef"]),
        "max_grad_norm": ppo["grad_norm"] if ppo.get("truncate_grads") else math.inf,
        "adaptive_kl": float(ppo["kl_threshold"]) if ppo.get("lr_schedule") == "adaptive" else 0.0,
        "anneal_learning_rate": ppo.get("lr_schedule") == "linear",
        "hidden_sizes": tuple(network["mlp"]["units"]),
        "critic_hidden_sizes": tuple((central["network"] if central else network)["mlp"]["units"]),
        "activation": network["mlp"]["activation"],
        "initial_log_std": float(noise.get("sigma_init", {}).get("val", 0)),
        "normalize_observations": ppo["normalize_input"],
        "normalize_rewards": normalizes_value,
        # Normalising the values cancels a fixed scale.
        "reward_scale": 1.0 if normalizes_value else float(ppo.get("reward_shaper", {}).get("scale_value", 1)),
        "actor_keys": actor_keys,
        "critic_keys": tuple(groups.get("states", ["critic"])) if central else actor_keys,
    }
    if rnn := network.get("rnn", {}):
        settings |= {"memory_size": rnn["units"], "sequence_length": ppo.get("seq_length", ppo.get("seq_len", 4))}
    memory = rnn.get("layers", 1), rnn.get("name", "gru")
    adapts, standardizes = settings["adaptive_kl"], ppo.get("normalize_advantage", True)
    is_per_epoch = ppo.get("schedule_type") == "standard"
    missing = {
        f"the algorithm {params['algo']['name']} (plain PPO here)": not params["algo"]["name"].startswith("a2c_"),
        "one MLP shared by the actor and the critic": not (central or network.get("separate")),
        _WHOLE_BATCH if standardizes else "raw advantages (standardised here)": True,
        _EXACT_KL: adapts,
        "a KL that covers one epoch (the whole update here)": adapts and ppo["mini_epochs"] > 1,
        "adapting the rate once an epoch (after each minibatch here)": adapts and is_per_epoch,
        "a lowest rate of 1e-6 (1e-5 here)": adapts,
        "the central critic's own rate and epochs": central,
        "normalize_value (rewards are normalised here)": normalizes_value,
        "time-outs as terminations (bootstrapped here)": not ppo.get("value_bootstrap"),
        "bounds_loss_coef": float(ppo.get("bounds_loss_coef", 0)),
        "state-dependent noise": not noise.get("fixed_sigma", True),
        "a {}-layer {} (one GRU here)".format(*memory): memory != (1, "gru"),
        "the CNN's layers": "cnn" in network,
        "clip_observations": "clip_observations" in wrapper,
    }
    return _preset(settings, wrapper.get("clip_actions"), source, missing)


def from_brax(config: dict[str, Any], num_envs: int, source: str) -> Preset:
    """What the config leaves out has the default of Brax's `ppo.train`."""
    network, minibatches = config.get("network_factory", {}), config["num_minibatches"]
    steps = config["unroll_length"] * config["batch_size"] * minibatches // num_envs
    total_steps = config["num_timesteps"] // config["action_repeat"]
    settings = _sizes(total_steps, num_envs, steps, config["num_updates_per_batch"], minibatches)
    settings |= {
        "learning_rate": config["learning_rate"],
        "anneal_learning_rate": False,
        "gamma": config["discounting"],
        "gae_lambda": config.get("gae_lambda", 0.95),
        "clip_range": config.get("clipping_epsilon", 0.3),
        "entropy_coef": config["entropy_cost"],
        "value_coef": config.get("vf_loss_coefficient", 0.5),
        "max_grad_norm": config.get("max_grad_norm") or math.inf,
        "hidden_sizes": tuple(network.get("policy_hidden_layer_sizes", (32,) * 4)),
        "critic_hidden_sizes": tuple(network.get("value_hidden_layer_sizes", (256,) * 5)),
        "activation": "swish",
        "normalize_observations": config["normalize_observations"],
        "normalize_rewards": False,
        "reward_scale": config["reward_scaling"],
    }
    # Tasks whose observation is one array have "state" for both keys, and Brax ignores them.
    if network.get("value_obs_key", "state") != "state":
        settings |= {"actor_keys": (network["policy_obs_key"],), "critic_keys": (network["value_obs_key"],)}
    unroll = config["unroll_length"]
    missing = {
        "tanh-squashed actions (clipped here)": True,
        "the entropy after tanh, which keeps actions off their bounds (the Gaussian's here)": config["entropy_cost"],
        "state-dependent noise": True,
        "advantages recomputed for each minibatch": True,
        f"advantages over {unroll} steps ({steps} here)": unroll != steps,
        "time-outs left out (bootstrapped here)": True,
    }
    return _preset(settings, None, source, missing)


CONVERSIONS = {"rsl_rl": from_rsl_rl, "rl_games": from_rl_games, "Brax": from_brax}
