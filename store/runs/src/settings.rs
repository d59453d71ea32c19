//! Finds the settings in which runs differ.

use rankbook_events::RunSetup;

/// A setting's name, and its value in each run that has it.
pub type Difference = (String, Vec<Option<String>>);

/// Lists a run's settings, the user's own first. A setting such as `AdamW { lr: 0.1, eps: 1e-8 }` is split into its kind
/// and its fields, so that a changed rate shows as `lr`.
pub fn flattened(setup: &RunSetup) -> Vec<(String, String)> {
    let basic = [
        ("ranks", setup.ranks.to_string()),
        ("precision", setup.precision.clone()),
        ("backend", setup.backend.clone()),
    ];
    let basic = basic.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| (name.to_owned(), value));
    let mut all: Vec<(String, String)> = Vec::new();
    let mut add = |name: &str, longer_name: String, value: &str| match all.iter().find(|(known, _)| known == name) {
        Some((_, known)) if is_same(known, value) => {}
        Some(_) => all.push((longer_name, value.to_owned())),
        None => all.push((name.to_owned(), value.to_owned())),
    };
    for (name, value) in &setup.hyperparameters {
        add(name, format!("setting.{name}"), value);
    }
    for (name, value) in setup.settings.iter().cloned().chain(basic) {
        let (kind, fields) = fields_of(&value).filter(|_| name == "optimizer").unwrap_or((&value, Vec::new()));
        add(&name, format!("trainer.{name}"), kind);
        fields.into_iter().for_each(|(field, value)| add(field, format!("{name}.{field}"), value));
    }
    all
}

fn fields_of(text: &str) -> Option<(&str, Vec<(&str, &str)>)> {
    let (kind, rest) = text.strip_suffix(" }")?.split_once(" { ").filter(|(_, rest)| !rest.contains('{'))?;
    let mut depth = 0;
    let is_separator = move |symbol| {
        depth += i32::from(symbol == '(') - i32::from(symbol == ')');
        symbol == ',' && depth == 0
    };
    Some((kind, rest.split(is_separator).map(|field| field.trim().split_once(": ")).collect::<Option<_>>()?))
}

/// `3e-3` and `0.003` are the same value.
fn is_same(a: &str, b: &str) -> bool {
    a == b || a.parse::<f64>().is_ok_and(|a| b.parse() == Ok(a) && a.abs() < 1e15)
}

/// Keeps the names whose values are not the same in all the lists.
pub fn differences(lists: &[Vec<(String, String)>]) -> Vec<Difference> {
    let mut seen = std::collections::HashSet::new();
    let names = lists.iter().flatten().map(|(name, _)| name).filter(|name| seen.insert(*name));
    let value = |list: &Vec<(String, String)>, name: &str| list.iter().find(|it| it.0 == name).map(|it| it.1.clone());
    let all = names.map(|name| (name.clone(), Vec::from_iter(lists.iter().map(|list| value(list, name)))));
    let is_equal = |pair: &[Option<String>]| matches!(pair, [Some(a), Some(b)] if is_same(a, b)) || pair[0] == pair[1];
    all.filter(|(_, values)| !values.windows(2).all(is_equal)).collect()
}

/// Describes each run by the settings that tell it from the others, as in `lr=0.01 width=64`. A run is compared with
/// those of its own name or, if there are none, with all.
pub fn labels(setups: &[&RunSetup]) -> Vec<String> {
    const MAX_SHOWN: usize = 4;
    let mut by_name = std::collections::BTreeMap::<&str, Vec<usize>>::new();
    setups.iter().enumerate().for_each(|(index, setup)| by_name.entry(&setup.name).or_default().push(index));
    let groups = by_name.into_values().filter(|group| group.len() > 1);
    let mut labels = vec![String::new(); setups.len()];
    for group in std::iter::once(Vec::from_iter(0..setups.len())).chain(groups) {
        let mut differing = differences(&Vec::from_iter(group.iter().map(|index| flattened(setups[*index]))));
        // An import has no settings, so what it lacks does not tell the others apart.
        differing.retain(|(_, values)| {
            let known = values
                .iter()
                .zip(&group)
                .filter(|(value, index)| value.is_some() || !setups[**index].settings.is_empty());
            Vec::from_iter(known).windows(2).any(|pair| pair[0].0 != pair[1].0)
        });
        for (place, index) in group.into_iter().enumerate() {
            let own = differing.iter().filter_map(|(name, values)| Some(format!("{name}={}", values[place].as_ref()?)));
            let mut shown = Vec::from_iter(own.take(MAX_SHOWN + 1));
            shown.iter_mut().skip(MAX_SHOWN).for_each(|more| *more = "…".to_owned());
            labels[index] = shown.join(" ");
        }
    }
    labels
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup(name: &str, lr: &str, own: &[(&str, &str)]) -> RunSetup {
        let settings = vec![("optimizer".to_owned(), format!("AdamW {{ lr: {lr}, betas: (0.9, 0.999) }}"))];
        let hyperparameters = own.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        RunSetup { name: name.to_owned(), settings, hyperparameters, ..RunSetup::default() }
    }

    #[test]
    fn a_run_is_labelled_by_what_tells_it_from_those_of_its_name() {
        let setups = [
            setup("a", "0.003", &[("lr", "3e-3"), ("width", "64")]),
            setup("a", "0.01", &[("lr", "0.01"), ("width", "64")]),
            setup("b", "0.003", &[("width", "32")]),
        ];
        assert_eq!(labels(&setups.each_ref()), ["lr=3e-3", "lr=0.01", "lr=0.003 width=32"]);
        let named_alike = flattened(&setup("a", "0.1", &[("lr", "high")]));
        assert!(named_alike.contains(&("optimizer.lr".to_owned(), "0.1".to_owned())), "{named_alike:?}");
    }
}
