//! Finds, without running a template, what would make it fail wherever it is reached.

use std::collections::BTreeSet;

use gotmpl::parse::{BranchNode, CommandNode, Expr, ListNode, Node, Parser, PipeNode};

use super::{Template, functions, outside, pattern};
use crate::providers::vault::paths::clean;

/// What a template does with a path.
pub(crate) enum Use {
    Read,
    Write,
}

/// Says what is wrong with such a use of a path, if anything.
pub(crate) type PathCheck<'a> = &'a dyn Fn(Use, &str) -> Result<(), String>;

pub(crate) fn lint(template: &Template, check_path: PathCheck<'_>) -> Result<(), String> {
    super::check(template)?;
    let left = template.left.as_deref().unwrap_or("{{");
    let right = template.right.as_deref().unwrap_or("}}");
    let parsed = Parser::new(&template.text, left, right).and_then(Parser::parse);
    let (tree, definitions) = parsed.map_err(|error| format!("it does not parse: {error}"))?;
    let defined: BTreeSet<_> = definitions
        .iter()
        .map(|definition| definition.name.as_str())
        .collect();
    for body in definitions
        .iter()
        .map(|definition| &definition.body)
        .chain([&tree])
    {
        let mut linter = Linter {
            defined: &defined,
            check_path,
            variables: vec!["$"],
            is_in_range: false,
        };
        linter.list(body)?;
    }
    Ok(())
}

struct Linter<'a> {
    defined: &'a BTreeSet<&'a str>,
    check_path: PathCheck<'a>,
    /// Those in scope.
    variables: Vec<&'a str>,
    is_in_range: bool,
}

impl<'a> Linter<'a> {
    fn list(&mut self, list: &'a ListNode) -> Result<(), String> {
        list.nodes.iter().try_for_each(|node| self.node(node))
    }

    fn node(&mut self, node: &'a Node) -> Result<(), String> {
        match node {
            Node::List(list) => self.list(list),
            Node::Action(action) => self.pipe(&action.pipe),
            Node::If(branch) | Node::With(branch) => self.branch(branch, self.is_in_range),
            Node::Range(branch) => self.branch(branch, true),
            Node::Template(used) if !self.defined.contains(used.name.as_str()) => Err(format!(
                "line {}: no template {:?} is defined",
                used.pos.line,
                used.name.as_str()
            )),
            Node::Template(used) => used.pipe.iter().try_for_each(|pipe| self.pipe(pipe)),
            Node::Break(at) | Node::Continue(at) if !self.is_in_range => Err(format!(
                "line {}: break and continue work only inside a range",
                at.line
            )),
            Node::Text(_) | Node::Define(_) | Node::Break(_) | Node::Continue(_) => Ok(()),
        }
    }

    fn branch(&mut self, branch: &'a BranchNode, body_is_in_range: bool) -> Result<(), String> {
        let outer_variables = self.variables.len();
        self.pipe(&branch.pipe)?;
        let was_in_range = std::mem::replace(&mut self.is_in_range, body_is_in_range);
        self.list(&branch.body)?;
        self.is_in_range = was_in_range;
        branch
            .else_body
            .iter()
            .try_for_each(|body| self.list(body))?;
        self.variables.truncate(outer_variables);
        Ok(())
    }

    fn pipe(&mut self, pipe: &'a PipeNode) -> Result<(), String> {
        for (index, command) in pipe.commands.iter().enumerate() {
            command
                .args
                .iter()
                .try_for_each(|argument| self.expression(argument))?;
            self.call(command, index > 0)
                .map_err(|why| format!("line {}: {why}", command.pos.line))?;
        }
        self.variables
            .extend(pipe.decl.iter().map(|name| name.as_str()));
        Ok(())
    }

    fn expression(&mut self, expression: &'a Expr) -> Result<(), String> {
        match expression {
            Expr::Variable(at, name, _) if !self.variables.contains(&name.as_str()) => Err(
                format!("line {}: the variable {name} is not defined", at.line),
            ),
            Expr::Pipe(_, pipe) => self.pipe(pipe),
            Expr::Chain(_, base, _) => self.expression(base),
            _ => Ok(()),
        }
    }

    fn call(&self, command: &CommandNode, is_piped: bool) -> Result<(), String> {
        let [Expr::Identifier(_, name), arguments @ ..] = &command.args[..] else {
            return Ok(());
        };
        let count = arguments.len() + usize::from(is_piped);
        let literal = |index: usize| match arguments.get(index) {
            Some(Expr::String(_, text)) => Some(&**text),
            _ => None,
        };
        functions::check_count(name, count)
            .and_then(|()| self.literals(name, literal))
            .map_err(|why| format!("{name}: {why}"))
    }

    /// Checks the arguments that stand in the template's own text.
    fn literals<'t>(
        &self,
        function: &str,
        literal: impl Fn(usize) -> Option<&'t str>,
    ) -> Result<(), String> {
        match (function, literal(0)) {
            ("regexMatch" | "regexReplaceAll", Some(expression)) => {
                pattern::compile(expression).map(drop)
            }
            ("secret" | "secrets" | "pkiCert", Some(path))
                if !path.is_empty() && clean(path).is_none() =>
            {
                Err("that is not a Vault path".into())
            }
            ("file", Some(path)) if !path.is_empty() => (self.check_path)(Use::Read, path),
            ("writeToFile", path) => {
                path.map_or(Ok(()), |path| (self.check_path)(Use::Write, path))?;
                let mut owners = [literal(1), literal(2)].into_iter().flatten();
                owners.try_for_each(|owner| outside::owner_id(owner).map(drop))
            }
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fault(text: &str) -> Option<String> {
        let template = Template {
            text: text.into(),
            ..Template::default()
        };
        let check_path = |_, path: &str| {
            path.starts_with("/vault/")
                .then_some(())
                .ok_or("only inside".into())
        };
        lint(&template, &check_path).err()
    }

    #[test]
    fn what_can_never_render_is_named() {
        for (text, want) in [
            (
                r#"{{ "x" | replaceAll "a" }}"#,
                "replaceAll: takes 3 arguments, and got 2",
            ),
            ("{{ $x }}", "$x"),
            ("{{ with $x := 1 }}{{ end }}{{ $x }}", "$x"),
            (r#"{{ template "nope" }}"#, "no template \"nope\""),
            ("{{ break }}", "range"),
            ("{{ range 1 }}{{ else }}{{ continue }}{{ end }}", "range"),
            (r#"{{ regexMatch `\pL` "" }}"#, "regexMatch: "),
            (r#"{{ secret "kv/../x" }}"#, "not a Vault path"),
            (
                r#"{{ "x" | writeToFile "/etc/k" "" "" "0644" }}"#,
                "only inside",
            ),
            (
                r#"{{ "x" | writeToFile "/vault/secrets/k" "app" "" "0644" }}"#,
                "as numbers",
            ),
        ] {
            let found = fault(text).unwrap_or_default();
            assert!(found.contains(want), "{text}: {found}");
        }
    }

    #[test]
    fn every_template_that_the_real_agent_renders_passes() {
        let templates = std::fs::read_to_string("tests/node/tests/shared/templates.txt").unwrap();
        for line in templates.lines() {
            assert_eq!(fault(&line.replace('⏎', "\n")), None, "{line}");
        }
    }
}
