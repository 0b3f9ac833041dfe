"""Writes the tutorial's made-up text-to-SQL rows, which have the form of WikiSQL's."""

import json
import random
from pathlib import Path

VALUES = {
    "Player": ["Ana Reis", "Tom Hale", "Li Wen", "Omar Aziz", "Eva Lind", "Raj Nair"],
    "Coach": ["Ida Berg", "Sam Cole", "Yuki Mori", "Leo Park"],
    "Team": ["Otters", "Comets", "Rovers", "Pilots", "Foxes"],
    "City": ["Oslo", "Lima", "Perth", "Accra", "Porto", "Kyoto"],
    "Venue": ["North Park", "Mill Road", "The Dome", "Lake Field"],
    "Result": ["won", "lost", "drawn"],
}
NUMBERS = {"Year": (1990, 2020), "Points": (0, 99), "Rank": (1, 20), "Crowd": (500, 9000)}
#: A way to ask for a column, and the SQL's function. Those with a function other than COUNT need a
#: column of numbers.
QUESTIONS = [
    ("What is the {}", ""),
    ("Name the {}", ""),
    ("How many {} entries are there", "COUNT "),
    ("What is the highest {}", "MAX "),
    ("What is the lowest {}", "MIN "),
    ("What is the average {}", "AVG "),
    ("What is the total {}", "SUM "),
]
COMPARISONS = [("of", "="), ("above", ">"), ("over", ">"), ("below", "<"), ("under", "<")]


def make_row(draw: random.Random) -> dict[str, str]:
    table = f"1-{draw.randrange(1000, 9999)}-{draw.randrange(1, 9)}"
    numeric = draw.sample(sorted(NUMBERS), 2)
    columns = draw.sample(draw.sample(sorted(VALUES), 2) + numeric, 4)
    opening, function = draw.choice(QUESTIONS)
    wanted = draw.choice(columns if function in ("", "COUNT ") else numeric)
    phrases, conditions = [], []
    for column in draw.sample([name for name in columns if name != wanted], draw.choice([1, 1, 2])):
        if column in NUMBERS:
            (word, operator), number = draw.choice(COMPARISONS), draw.randint(*NUMBERS[column])
            phrases.append(f"with a {column.lower()} {word} {number}")
            conditions.append(f"{column} {operator} {number}")
        else:
            value = draw.choice(VALUES[column])
            phrases.append(draw.choice([f"when the {column.lower()} is {value}", f"for {value}"]))
            conditions.append(f"{column} = '{value}'")
    question = f"{opening.format(wanted.lower())} {' and '.join(phrases)}?"
    query = f"SELECT {function}{wanted} FROM {table} WHERE {' AND '.join(conditions)}"
    return {"text": f"table: {table}\ncolumns: {', '.join(columns)}\nQ: {question}\nA: {query}"}


if __name__ == "__main__":
    generator = random.Random(0)
    for split, count in [("train", 160), ("valid", 24), ("test", 60)]:
        lines = [json.dumps(make_row(generator)) + "\n" for _ in range(count)]
        Path(__file__).with_name(f"sql-{split}.jsonl").write_text("".join(lines))
