"""The names that people give to columns. Letter case and punctuation never matter."""

import re
from functools import lru_cache

ACTION = ("action", "actions", "acts")
STATE = (
    "observation_state",
    "observations_qpos",
    "state",
    "states",
    "qpos",
    "observation_proprio",
    "proprio",
    "obs",
    "observation",
    "observations",
)
TASK = ("task", "language_instruction", "natural_language_instruction", "instruction", "prompt", "lang", "language")
"""Each in the order of preference."""

ACTION_PART = re.compile(r"actions?(_.+|\d+)|(a|act)_?\d+")
STATE_PART = re.compile(r"(observations?_)?(states?|qpos)(_.+|\d+)|(s|obs|observations?)_?\d+")
BESIDE_STATE = re.compile(r"observation_(state_.+|environment_state)")
SENSOR = re.compile(r"observations?[/.].*", re.IGNORECASE)
NOT_A_SENSOR = re.compile(r"language|instruction|embedding|intrinsic|extrinsic|(sensor|camera)_param|point_?cloud")
ABOUT_VALUES = re.compile(
    r".*_(time|times|timestamps?|stamp|(time|timestamp|stamp)_(s|ms|us|ns)|is_pad|mask|valid|type|names?|labels?|text"
    r"|description|source|mean|std|q01|q99|dims?|space|horizon|log_?probs?|terminate|terminate_episode)"
)
"""Says something about an action or a state, and is no part of one."""
_JAW, _AIM = "(gripper|grip|jaw)", "(targets?|setpoints?|desired)"
COMMAND = re.compile(
    r"(.+_)?(actions?|cmd|commands?|commanded|ctrl)(_.+|\d+)?|.*joint_trajectory|control|suction|base_vel(ocity)?"
    rf"|{_JAW}(_(open|closed?))?|({_JAW}|joints?|head|base|torso)_{_AIM}|{_AIM}_({_JAW}|joints?|head|base|torso)"
)
NOT_A_COMMAND = re.compile(r"(obs|observations?|next|prev|previous|last|annotation|infos?|meta|metadata|env)_.*")
DOUBTFUL_PART = re.compile(
    r"actions?_(index|idx|id|t|dt|min|max|low|high|scale|step|count|mode|latency|delay|noise|norm|repeat)"
)
NUMBERED_PART = re.compile(r"(actions?|(observations?_)?states?)_?\d+")
GRIPPER = re.compile(r"grip|jaw|finger|hand")

_EPISODE = r"(episode|ep|demo|demonstration|traj|trajectory|trial|rollout)s?"
EPISODE_ID = re.compile(rf"{_EPISODE}_?(index|idx|ids?|number|num|no|nr|name)?")
EPISODE_GROUP = re.compile(rf"({EPISODE_ID.pattern}|run|take)?_?\d+")
LENGTHS = re.compile(rf"({_EPISODE}_?)?(lengths?|lens?)")
BOUNDS = re.compile(
    rf"{LENGTHS.pattern}|{_EPISODE}_?(ends?|starts?|bounds|boundaries|offsets)(_ind(ex|ices)|_idx)?|indices"
)
END_FLAG = re.compile(
    r"(is_|next_)?(dones?|terminals?|terminated|terminations?|truncated|truncations?|timeouts?)|is_last|end_of_episode"
)
START_FLAG = re.compile(r"is_first|new_episode|start_of_episode")
LIKELY_MARK = re.compile(rf"(^|_)({_EPISODE}|run|take|session|attempt|recording|reset)(_|$)")
MAY_MARK = re.compile(rf"(^|_)({_EPISODE}|run|take|session|attempt|seq|recording|segment|reset|first|last|end)")
OUTCOME = re.compile(r"reward|rews|return|success|fail|discount|task|valid")
FRAME = re.compile(r"(frame|step|time_?step)s?(_?(index|idx|id|number|num|no))?")
_TIME, _UNIT = r"(time_?stamps?|times?|datetime|stamp|clock)", r"(_(s|sec|secs|seconds|ms|us|ns))?"
TIME = re.compile(rf"({_TIME}|t){_UNIT}")
LIKELY_TIME = re.compile(rf"((actions?|wall|sim|unix|epoch|ros|sys|system|elapsed)_?{_TIME}|elapsed|actions?_t){_UNIT}")
OTHER_TIME = re.compile(rf".+_{_TIME}{_UNIT}")


@lru_cache(maxsize=4096)
def plain(name: str) -> str:
    """ "Action/Left Arm" gives "action_left_arm"."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


def leaf(name: str) -> str:
    """The plain name without its groups: "meta/Episode_Ends" gives "episode_ends"."""
    return plain(name.rpartition("/")[2])


def natural(name: object) -> list[str | int]:
    """A sort key that puts demo_2 before demo_10."""
    return [int(part) if part.isdecimal() else part.lower() for part in re.split(r"(\d+)", str(name))]


def seconds_per_tick(column: str) -> float:
    """The unit that a time column's name states; seconds unless it says otherwise."""
    return {"ms": 1e-3, "us": 1e-6, "ns": 1e-9}.get(plain(column).rpartition("_")[2], 1.0)
