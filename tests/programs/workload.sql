-- About a million allocations in Debian's sqlite3.
CREATE TABLE item(id INTEGER PRIMARY KEY, name TEXT, kind INTEGER, price REAL);
WITH RECURSIVE counter(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < 120000)
INSERT INTO item SELECT n, printf('item-%d-%s', n * 7919 % 100003, hex(n)), n % 97, n * 0.25 FROM counter;
CREATE INDEX item_name ON item(name);
SELECT count(*), sum(length(upper(name))) FROM item;
SELECT kind, length(group_concat(name)) FROM item GROUP BY kind ORDER BY 2 DESC, 1 LIMIT 3;
UPDATE item SET name = replace(name, 'item', 'thing') WHERE id % 3 = 0;
SELECT count(DISTINCT substr(name, 1, 9)) FROM item;
