//! Parses a template, and makes the engine as strict as Go where it is more lenient.
//!
//! It would accept a block with no `end`, find an unknown function only on reaching it, and print `<no value>` for a
//! field of a missing key. The last would turn a wrong path into a file with a wrong password in it.

use gotmpl::parse::{CommandNode, Expr, ListNode, Node, Parser, PipeNode, SmolStr};

use super::{Template, bytes, functions};

/// The function that every field access becomes a call of. No template can name it.
pub const FIELDS: &str = "fields of";

/// The name of the template itself, beside those that it defines.
pub const NAME: &str = "the template";

const BUILT_IN: &str = "and or not len index slice print printf println html js urlquery call eq ne lt le gt ge";

pub fn build(template: &Template) -> Result<gotmpl::Template, String> {
    let (left, right) = (template.left.as_deref().unwrap_or("{{"), template.right.as_deref().unwrap_or("}}"));
    let text = bytes::to_text(template.text.as_bytes());
    let parse = |text: &str| Parser::new(text, left, right)?.parse();
    let (tree, definitions) = parse(&text).map_err(|error| format!("it does not parse: {error}"))?;
    // If one more `end` is welcome, one was missing.
    let ended = parse(&format!("{text} {left} end {right}x"));
    if ended.is_ok_and(|(tree, _)| matches!(tree.nodes.last(), Some(Node::Text(last)) if &*last.text == "x")) {
        return Err("it does not parse: an if, range, with or define has no end".into());
    }
    let mut engine = gotmpl::Template::new(NAME);
    let named = definitions.into_iter().map(|definition| (definition.name, definition.body));
    for (name, mut body) in named.chain([(NAME.into(), tree)]) {
        list(&mut body)?;
        engine = engine.add_parse_tree(&name, body);
    }
    Ok(engine)
}

fn list(nodes: &mut ListNode) -> Result<(), String> {
    nodes.nodes.iter_mut().try_for_each(|node| match node {
        Node::List(inner) => list(inner),
        Node::Action(action) => pipe(&mut action.pipe),
        Node::If(branch) | Node::Range(branch) | Node::With(branch) => {
            pipe(&mut branch.pipe)?;
            [&mut branch.body].into_iter().chain(&mut branch.else_body).try_for_each(list)
        }
        Node::Template(call) => call.pipe.iter_mut().try_for_each(pipe),
        Node::Define(definition) => list(&mut definition.body),
        Node::Text(_) | Node::Break(_) | Node::Continue(_) => Ok(()),
    })
}

fn pipe(pipe: &mut PipeNode) -> Result<(), String> {
    pipe.commands.iter_mut().flat_map(|command| &mut command.args).try_for_each(expression)
}

fn expression(expr: &mut Expr) -> Result<(), String> {
    let pos = expr.pos();
    let (base, fields): (Expr, &Vec<SmolStr>) = match expr {
        Expr::Identifier(_, name) if BUILT_IN.split(' ').any(|known| known == name) || functions::exists(name) => {
            return Ok(());
        }
        Expr::Identifier(_, name) => {
            return Err(format!(
                "line {}: the function {name} is not supported; docs/vault.md lists those that are",
                pos.line
            ));
        }
        Expr::Pipe(_, inner) => return pipe(inner),
        Expr::Field(_, fields) => (Expr::Dot(pos), fields),
        Expr::Variable(_, name, fields) if !fields.is_empty() => {
            (Expr::Variable(pos, name.clone(), Vec::new()), fields)
        }
        Expr::Chain(_, base, fields) => {
            expression(base)?;
            ((**base).clone(), fields)
        }
        _ => return Ok(()),
    };
    let names = fields.iter().map(|field| Expr::String(pos, field.as_str().into()));
    let args = [Expr::Identifier(pos, FIELDS.into()), base].into_iter().chain(names).collect();
    *expr = Expr::Pipe(
        pos,
        PipeNode { pos, decl: Vec::new(), commands: vec![CommandNode { pos, args }], is_assign: false },
    );
    Ok(())
}
