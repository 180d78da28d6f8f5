"""Where five Atari games keep their state, as labelled by Anand et al. 2019 (arXiv:1906.08226)."""

RAM_LABELS: dict[str, dict[str, dict[str, int | list[int]]]] = {
    "pong": {
        "agent": {"player_y": 51, "player_x": 46},
        "small_objects": {"ball_x": 49, "ball_y": 54},
        "other_objects": {"enemy_y": 50, "enemy_x": 45},
        "score_and_clock": {"player_score": 14, "enemy_score": 13},
    },
    "boxing": {
        "agent": {"player_x": 32, "player_y": 34},
        "other_objects": {"enemy_x": 33, "enemy_y": 35},
        "score_and_clock": {"clock": 17, "player_score": 18, "enemy_score": 19},
    },
    "breakout": {
        "agent": {"player_x": 72},
        "small_objects": {"ball_x": 99, "ball_y": 101},
        "score_and_clock": {"score": 84},
        "rest": {"blocks_hit": 77, "block_map": list(range(30))},
    },
    "freeway": {
        "agent": {"player_y": 14},
        "other_objects": {"car_x": list(range(108, 118))},
        "score_and_clock": {"score": 103},
    },
    "montezuma_revenge": {
        "agent": {"player_x": 42, "player_y": 43},
        "other_objects": {"skull_x": 47, "skull_y": 46, "key_x": 44, "key_y": 45},
        "score_and_clock": {"lives": 58, "score": [19, 20, 21]},
        "rest": {"facing": 52, "room": 3, "level": 57, "items": 61, "room_state": 62},
    },
}


def ram_addresses(rom: str) -> dict[str, int | list[int]]:
    """Return a game's variables by name, without their categories."""
    return {name: x for group in RAM_LABELS.get(rom, {}).values() for name, x in group.items()}


"""Each game's variables by category. A variable is one RAM address, or several."""
