// A source file for the benchmark to compile. Its templates give the compiler deep stacks.
#include <algorithm>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <unordered_map>
#include <variant>
#include <vector>

using Value = std::variant<long, double, std::string>;
using Row = std::map<std::string, Value>;

static Row parse(const std::string &line) {
    Row row;
    std::istringstream words(line);
    for (std::string key, text; words >> key >> text;) {
        row[key] = text[0] == '#' ? Value(std::stol(text.substr(1))) : Value(text);
    }
    return row;
}

void print_first_of_each_group() {
    std::unordered_map<std::string, std::vector<std::shared_ptr<Row>>> groups;
    for (std::string line; std::getline(std::cin, line);) {
        groups[line.substr(0, 1)].push_back(std::make_shared<Row>(parse(line)));
    }
    const std::function<void(const Value &)> print = [](const Value &value) {
        std::visit([](const auto &content) { std::cout << content << '\n'; }, value);
    };
    for (auto &group : groups) {
        auto &rows = group.second;
        std::stable_sort(rows.begin(), rows.end(), [](auto &one, auto &other) { return *one < *other; });
        for (const auto &field : *rows.front()) print(field.second);
    }
}
